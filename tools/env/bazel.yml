# Bazel has a prefix of its own: its Abseil conflicts with LibTorch's.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bazel=7.7.1
