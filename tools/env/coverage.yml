# tools/coverage reads clang's counters with these. The version has to be clang.yml's.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llvm-tools=22.1.0
