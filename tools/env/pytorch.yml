# lib/examples/check_fine_tune.py compares the library with this PyTorch, which also writes the tests' reference files.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14.1
  - safetensors=0.7.0
  - transformers=5.9.0
