# The library, the examples and the tests compile against these, besides LibTorch. tools/bundle carries each of them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11=2.7.2
  - gtest=1.18.0
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - reproc-cpp=14.2.8.post0
