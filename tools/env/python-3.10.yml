# This is an interpreter for tools/witness, and the oldest that the offline runner works with.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
