# join_ranks() and its engines: ampguard::mpi.

ampguard_find_engines(${AMPGUARD_CUDA})
ampguard_sources(engine_sources lib/distributed/engines/*.cc)
add_library(ampguard_mpi STATIC ${engine_sources})
add_library(ampguard::mpi ALIAS ampguard_mpi)
set_target_properties(ampguard_mpi PROPERTIES EXPORT_NAME mpi UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_definitions(ampguard_mpi PRIVATE NDEBUG OMPI_SKIP_MPICXX
                                                "$<$<BOOL:${AMPGUARD_CUDA}>:AMPGUARD_WITH_CUDA>")
target_link_libraries(ampguard_mpi PUBLIC ampguard PRIVATE ampguard_kernels ampguard::engines)
