# uv installs the upstream releases on which tools/witness runs its scripts.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - uv=0.12.21
