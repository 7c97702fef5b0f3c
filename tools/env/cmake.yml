# CI builds with these, and the tests of the offline runner use them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake=4.4
  - ninja=1.13
