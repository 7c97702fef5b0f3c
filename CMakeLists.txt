# docs/building.md lists the options. Sources are found by the same globs as in the BUILD files.
cmake_minimum_required(VERSION 3.24)
project(ampguard VERSION 0.1.0 DESCRIPTION "Mixed-precision training for LibTorch" LANGUAGES CXX)

option(AMPGUARD_CUDA "Build the CUDA kernels; needs nvcc and a CUDA LibTorch" OFF)
option(AMPGUARD_TESTS "Build the cases, the tests and the benchmark" ${PROJECT_IS_TOP_LEVEL})
option(AMPGUARD_INSTALL "Add the install and package rules" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/find_libtorch.cmake)
include(cmake/library.cmake)
if(AMPGUARD_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
if(AMPGUARD_INSTALL)
  include(cmake/package.cmake)
endif()
