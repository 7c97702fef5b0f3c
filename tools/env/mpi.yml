# This is the engine for several ranks. Only //lib:mpi and the tests need it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - mpich=5.0.2
