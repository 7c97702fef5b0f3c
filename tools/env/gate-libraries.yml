# What the release gate compiles against, kept apart from what is linked together with LibTorch.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11=2.7.2
  - inja=3.5.0
  - libarchive=3.8
  - nlohmann_json=3.12.0
  - pugixml=1.15
  - tomlplusplus=3.3.0
