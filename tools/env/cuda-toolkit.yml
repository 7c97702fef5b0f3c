# These are nvcc and the CUDA runtime. The host compiler is the machine's own, so cuda-nvcc itself is left out.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version=13.0
  - cuda-nvcc-impl=13.0
  - cuda-cudart-dev=13.0
  - cuda-cuobjdump=13.0
  - cuda-nvdisasm=13.0
