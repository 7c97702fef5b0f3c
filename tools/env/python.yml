# What the commands in tools/ run on, so that a user needs no Python of their own.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - jinja2=3.1.6
