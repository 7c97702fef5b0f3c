# These are the programs that tools/lint runs. mypy takes the types of libraries from python.yml's environment.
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
