# This is LibTorch for --config=cuda, with the cuDNN that it was built for.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.0=cuda130*
  - cudnn=9
