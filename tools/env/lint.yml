# The programs that tools/lint runs, and the Python of tools/mutate.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - clang=22.1.0
  - buildifier=8.5.1
  - shellcheck=0.11.0
  - actionlint=1.7.12
  - mypy=2.3.0
  - ruff=0.16.9
  - python=3.11
  - jinja2=3.1.6
  - pytest=9.1.1
  - msgspec=0.20.0
  - python-libarchive-c=5.3
  - libarchive=3.8
