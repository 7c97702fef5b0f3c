# The cases, the unit tests and the benchmark. A CTest test is one program on one back end, labelled with its family
# (or its folder) and the back end. The cases leave their records in results/, for tools/gate --results.

find_package(GTest 1.17 CONFIG REQUIRED)

ampguard_sources(sources kernels/emulator/*.cc kernels/testing/*.cc)
add_library(ampguard_kernel_testing STATIC ${sources})
target_compile_options(ampguard_kernel_testing PRIVATE ${AMPGUARD_KERNEL_OPTIONS})
target_link_libraries(ampguard_kernel_testing PUBLIC ampguard_kernels GTest::gmock)
target_link_options(ampguard_kernel_testing PUBLIC "LINKER:--allow-shlib-undefined")

add_custom_target(
  ampguard_digest_source
  COMMAND tools/build/source_digest "${PROJECT_BINARY_DIR}/digest.cc"
  BYPRODUCTS "${PROJECT_BINARY_DIR}/digest.cc"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  VERBATIM)
add_library(ampguard_digest STATIC "${PROJECT_BINARY_DIR}/digest.cc")
add_dependencies(ampguard_digest ampguard_digest_source)

# Holds the precompiled header that everything below shares. Unoptimised: LibTorch does the heavy work.
# TORCH_COPTS in tools/build/rules.bzl explains NDEBUG.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(ampguard_libtorch_headers OBJECT "${PROJECT_BINARY_DIR}/empty.cc")
target_compile_features(ampguard_libtorch_headers PUBLIC cxx_std_20)
target_compile_options(ampguard_libtorch_headers PUBLIC -O0 -DNDEBUG)
target_link_libraries(ampguard_libtorch_headers PUBLIC ampguard::libtorch)
target_precompile_headers(ampguard_libtorch_headers PRIVATE <torch/torch.h>)

function(ampguard_use_libtorch target)
  target_compile_options(${target} PRIVATE -O0 -DNDEBUG)
  target_include_directories(${target} SYSTEM PRIVATE "${AMPGUARD_JSON_INCLUDE}")
  target_precompile_headers(${target} REUSE_FROM ampguard_libtorch_headers)
  # An executable would otherwise get -fPIE, with which the header, built with -fPIC, is not valid.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()

# simulator/BUILD explains the parts. Nothing calls the stand-ins' CUDA back end by a name that the library does not
# also define, weakly, so the linker has to be told to take it.
if(AMPGUARD_CUDA)
  add_library(ampguard_simulator STATIC simulator/absent.cc)
  target_link_libraries(ampguard_simulator PUBLIC ampguard_kernel_testing)
else()
  ampguard_sources(sources simulator/core/*.cc simulator/cuda/*.cc)
  add_library(ampguard_simulated_cuda OBJECT ${sources})
  target_compile_options(ampguard_simulated_cuda PRIVATE ${AMPGUARD_KERNEL_OPTIONS})
  target_include_directories(ampguard_simulated_cuda PUBLIC simulator/cuda/include)
  target_link_libraries(ampguard_simulated_cuda PUBLIC ampguard_kernel_testing)

  ampguard_sources(sources simulator/torch/*.cc)
  add_library(ampguard_simulated_devices STATIC ${sources} lib/engines/internal/nccl_engine.cc lib/base/internal/cuda_stream.cc)
  target_compile_definitions(ampguard_simulated_devices PRIVATE AMPGUARD_WITH_CUDA)
  target_link_libraries(ampguard_simulated_devices PRIVATE ampguard_simulated_cuda ampguard_mpi)
  ampguard_use_libtorch(ampguard_simulated_devices)
  add_library(ampguard_simulator INTERFACE)
  target_link_libraries(ampguard_simulator INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,ampguard_simulated_devices>")
endif()

ampguard_sources(sources lib/testing/*.cc harness/*.cc cases/upstream/*.cc)
list(FILTER sources EXCLUDE REGEX "/harness/main\\.cc$")
add_library(ampguard_harness STATIC ${sources})
set_target_properties(ampguard_harness PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(ampguard_harness PUBLIC ampguard_simulator ampguard_mpi ampguard_kernel_testing ampguard_digest)
target_compile_definitions(ampguard_harness PRIVATE "AMPGUARD_MPIEXEC=\"${MPIEXEC_EXECUTABLE}\""
                                                    "$<$<BOOL:${AMPGUARD_CUDA}>:AMPGUARD_WITH_CUDA>")
ampguard_use_libtorch(ampguard_harness)
add_library(ampguard_case_main OBJECT harness/main.cc)
target_link_libraries(ampguard_case_main PUBLIC ampguard_harness)
ampguard_use_libtorch(ampguard_case_main)

# Registers the program with CTest once it is built, as it then says which back ends it has tests for.
function(ampguard_add_tests target name labels)
  set(list "${PROJECT_BINARY_DIR}/tests/${target}.cmake")
  add_custom_command(
    TARGET ${target} POST_BUILD
    COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:${target}>" "-DNAME=${name}" "-DLABELS=${labels}"
            "-DRESULTS=${PROJECT_BINARY_DIR}/results" "-DLIST=${list}" -P cmake/list_tests.cmake
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    VERBATIM)
  file(WRITE "${list}.include"
       "include([[${list}]] OPTIONAL RESULT_VARIABLE built)\n"
       "if(NOT built)\n"
       "  add_test([[${name}/not_built]] false)\n"
       "  set_tests_properties([[${name}/not_built]] PROPERTIES LABELS [[${labels}]])\n"
       "endif()\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${list}.include")
endfunction()

file(GLOB cases CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/cases" cases/*/*.cc)
foreach(source IN LISTS cases)
  cmake_path(GET source PARENT_PATH family)
  if(EXISTS "${PROJECT_SOURCE_DIR}/cases/${family}/BUILD")
    continue()
  endif()
  cmake_path(REMOVE_EXTENSION source OUTPUT_VARIABLE name)
  string(REPLACE "/" "." target "case.${name}")
  add_executable(${target} "cases/${source}")
  target_link_libraries(${target} PRIVATE ampguard_case_main)
  ampguard_use_libtorch(${target})
  ampguard_add_tests(${target} "${name}" "cases;${family}")
endforeach()

find_program(AMPGUARD_COMPUTE_SANITIZER compute-sanitizer HINTS "${CUDAToolkit_BIN_DIR}")
file(GLOB_RECURSE unit_tests CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" kernels/*_test.cc lib/*_test.cc
     harness/*_test.cc simulator/*_test.cc)
if(AMPGUARD_CUDA)
  list(FILTER unit_tests EXCLUDE REGEX "^simulator/")
endif()
foreach(source IN LISTS unit_tests)
  cmake_path(REMOVE_EXTENSION source OUTPUT_VARIABLE name)
  string(REGEX MATCH "^[a-z]+" folder "${name}")
  string(REPLACE "/" "." target "${name}")
  add_executable(${target} "${source}")
  if(folder STREQUAL "kernels")
    target_compile_options(${target} PRIVATE ${AMPGUARD_KERNEL_OPTIONS})
    target_link_libraries(${target} PRIVATE ampguard_kernel_testing GTest::gtest_main)
  else()
    target_link_libraries(${target} PRIVATE ampguard_harness ampguard::engines GTest::gtest_main)
    if(name STREQUAL "lib/examples/fine_tune_test")
      target_sources(${target} PRIVATE lib/examples/bert.cc)
    elseif(folder STREQUAL "simulator")
      target_include_directories(${target} PRIVATE simulator/cuda/include)
    endif()
    ampguard_use_libtorch(${target})
  endif()
  ampguard_add_tests(${target} "${name}" ${folder})

  if(AMPGUARD_CUDA AND AMPGUARD_COMPUTE_SANITIZER AND name MATCHES "^kernels/(step|repeatability)_test$")
    foreach(tool memcheck racecheck initcheck synccheck)
      add_test(NAME "sanitizer/${name}/${tool}" CONFIGURATIONS Sanitize
               COMMAND "${AMPGUARD_COMPUTE_SANITIZER}" --tool ${tool} --error-exitcode 1 $<TARGET_FILE:${target}>
                       "--gtest_filter=*/cuda")
      set_tests_properties("sanitizer/${name}/${tool}" PROPERTIES LABELS sanitizer TIMEOUT 480
                                                                  ENVIRONMENT AMPGUARD_REQUIRE_CUDA=1)
    endforeach()
  endif()
endforeach()

ampguard_sources(sources tools/bench/*.cc)
list(FILTER sources EXCLUDE REGEX "/ranks\\.cc$")
add_executable(ampguard_bench EXCLUDE_FROM_ALL ${sources})
set_target_properties(ampguard_bench PROPERTIES UNITY_BUILD ON)
target_include_directories(ampguard_bench SYSTEM PRIVATE "${AMPGUARD_JSON_INCLUDE}")
target_link_libraries(ampguard_bench PRIVATE ampguard ampguard_kernels ampguard_digest)
