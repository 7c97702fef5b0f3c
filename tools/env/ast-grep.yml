# ast-grep finds the places in C++ where tools/mutate --generated can plant a fault.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ast-grep=0.41.0
