# The kernels and the library: ampguard::ampguard.

function(ampguard_sources variable)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/")
  file(GLOB found CONFIGURE_DEPENDS ${ARGN})
  list(FILTER found EXCLUDE REGEX "_test\\.cc$")
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# This follows a project's own flags, and so undoes its -ffast-math for our sources. kernels/ieee.h says why.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>")

# The same as KERNEL_COPTS in tools/build/rules.bzl, which says why.
set(AMPGUARD_KERNEL_OPTIONS "$<$<COMPILE_LANGUAGE:CXX>:-O2;-ffp-contract=off;-fno-math-errno>")

ampguard_sources(kernel_sources kernels/*.cc kernels/cpu/*.cc)
add_library(ampguard_kernels STATIC ${kernel_sources})
target_compile_features(ampguard_kernels PUBLIC cxx_std_20)
target_compile_options(ampguard_kernels PRIVATE ${AMPGUARD_KERNEL_OPTIONS})
target_include_directories(ampguard_kernels PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")

# Only its headers are used, and only here. Before 1.2 it truncates to bf16 where we round.
find_path(AMPGUARD_HIGHWAY_INCLUDE hwy/highway.h)
set(highway_version 0)
if(AMPGUARD_HIGHWAY_INCLUDE)
  file(READ "${AMPGUARD_HIGHWAY_INCLUDE}/hwy/base.h" text)
  if(text MATCHES "define HWY_MAJOR ([0-9]+)[^#]*#define HWY_MINOR ([0-9]+)")
    set(highway_version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
  endif()
endif()
if(highway_version VERSION_GREATER_EQUAL 1.2)
  target_include_directories(ampguard_kernels SYSTEM PRIVATE "${AMPGUARD_HIGHWAY_INCLUDE}")
else()
  message(STATUS "ampguard: Highway 1.2 or later was not found, so steps on the CPU will use the slower portable loops")
  target_compile_definitions(ampguard_kernels PRIVATE AMPGUARD_WITHOUT_HIGHWAY)
endif()

if(AMPGUARD_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  # A target of its own, as CMake before 3.25.2 does not know that nvcc has C++20, and has to be tricked.
  add_library(ampguard_cuda_kernels OBJECT kernels/cuda/cuda_backend.cu)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
    set_target_properties(ampguard_cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_EXTENSIONS OFF)
  else()
    set_target_properties(ampguard_cuda_kernels PROPERTIES CUDA_STANDARD 20)
  endif()
  target_include_directories(ampguard_cuda_kernels PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(ampguard_cuda_kernels PRIVATE -O3 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true -lineinfo)
  find_package(CUDAToolkit REQUIRED)
  target_sources(ampguard_kernels PRIVATE $<TARGET_OBJECTS:ampguard_cuda_kernels>)
  target_link_libraries(ampguard_kernels PUBLIC CUDA::cudart)
else()
  target_sources(ampguard_kernels PRIVATE kernels/cuda/without_cuda.cc)
endif()

ampguard_find_libtorch(${AMPGUARD_CUDA})

# Only its headers are used, and only inside the library. A project that does not have them need not install them.
find_path(AMPGUARD_JSON_INCLUDE nlohmann/json.hpp)
if(NOT AMPGUARD_JSON_INCLUDE)
  execute_process(COMMAND "${PROJECT_SOURCE_DIR}/tools/env/install" libraries OUTPUT_VARIABLE json_SOURCE_DIR
                  OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE no_conda ERROR_QUIET)
  if(no_conda)
    include(FetchContent)
    FetchContent_Declare(ampguard_json GIT_REPOSITORY https://github.com/nlohmann/json GIT_TAG v3.12.0 GIT_SHALLOW ON
                         SOURCE_SUBDIR include)
    FetchContent_MakeAvailable(ampguard_json)
    set(json_SOURCE_DIR "${ampguard_json_SOURCE_DIR}")
  endif()
  set(AMPGUARD_JSON_INCLUDE "${json_SOURCE_DIR}/include")
endif()

# Puts lib/ at <ampguard/...>.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/lib" "${PROJECT_BINARY_DIR}/include/ampguard" SYMBOLIC)
# Or, with a build folder inside the checkout, Bazel's //... would find lib/ a second time through that link.
file(TOUCH "${PROJECT_BINARY_DIR}/include/DONT_FOLLOW_SYMLINKS_WHEN_TRAVERSING_THIS_DIRECTORY_VIA_A_RECURSIVE_TARGET_PATTERN")

ampguard_sources(library_sources lib/*/*.cc lib/*/internal/*.cc)
list(FILTER library_sources EXCLUDE REGEX "/lib/(testing|examples)/[^/]*$")
add_library(ampguard STATIC ${library_sources})
add_library(ampguard::ampguard ALIAS ampguard)
# Nearly all of the time goes into LibTorch's headers, so they are read once for the whole library.
set_target_properties(ampguard PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_features(ampguard PUBLIC cxx_std_20)
# TORCH_COPTS in tools/build/rules.bzl explains NDEBUG.
target_compile_definitions(ampguard PRIVATE NDEBUG "$<$<BOOL:${AMPGUARD_CUDA}>:AMPGUARD_WITH_CUDA>")
target_include_directories(ampguard PUBLIC "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
target_include_directories(ampguard SYSTEM PRIVATE "${AMPGUARD_JSON_INCLUDE}")
target_link_libraries(ampguard PUBLIC ampguard::libtorch PRIVATE ampguard_kernels)
