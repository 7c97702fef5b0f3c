# `cmake --install` and CPack: static libraries, the public headers, and what find_package(ampguard) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ampguard")
install(TARGETS ampguard ampguard_kernels EXPORT ampguard INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT ampguard NAMESPACE ampguard:: FILE ampguardTargets.cmake DESTINATION "${config_folder}")
if(AMPGUARD_MPI)
  install(TARGETS ampguard_mpi EXPORT ampguard_mpi)
  install(EXPORT ampguard_mpi NAMESPACE ampguard:: FILE ampguardMpiTargets.cmake DESTINATION "${config_folder}")
  install(FILES cmake/find_engines.cmake DESTINATION "${config_folder}")
endif()
install(DIRECTORY lib/ DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/ampguard" FILES_MATCHING PATTERN "*.h"
        REGEX "/lib/([a-z]+/internal|testing|examples|distributed/engines)$" EXCLUDE)

configure_file(cmake/ampguardConfig.cmake.in ampguardConfig.cmake @ONLY)
write_basic_package_version_file(ampguardConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/find_libtorch.cmake "${PROJECT_BINARY_DIR}/ampguardConfig.cmake"
              "${PROJECT_BINARY_DIR}/ampguardConfigVersion.cmake" DESTINATION "${config_folder}")

if(AMPGUARD_CUDA)
  set(flavour cuda)
else()
  set(flavour cpu)
endif()
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "ampguard-${PROJECT_VERSION}-libtorch${AMPGUARD_LIBTORCH_VERSION}-${flavour}")
include(CPack)
