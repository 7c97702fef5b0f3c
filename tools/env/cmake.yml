# For CI's run of the CMake build.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake=4.4
  - ninja=1.13
