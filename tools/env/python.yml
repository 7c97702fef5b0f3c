# The commands in tools/ and the Python tests run on this, so that a user needs no Python of their own.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - jinja2=3.1.6
  - msgspec=0.20.0
  - python-libarchive-c=5.3
  - libarchive=3.8
  - crcmod=1.7
  - pytest=9.1.1
