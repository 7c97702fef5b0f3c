# Everything else that the project compiles against.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gtest=1.18.0
  - libhwy=1.4.0
  - nlohmann_json=3.12.0
  - cli11=2.7.2
  - pugixml=1.15
  - inja=3.5.0
