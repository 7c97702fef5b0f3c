# What the kernels and the tests compile against, besides LibTorch.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gtest=1.18.0
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
