# This is an interpreter for tools/witness.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.8
