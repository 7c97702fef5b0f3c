# This file declares ampguard's own cases, its unit tests and the benchmark.

ampguard_add_cases()

ampguard_add_digest(ampguard_test_digest --tests)
add_library(ampguard_kernel_test_main OBJECT kernels/testing/main.cc)
target_link_libraries(ampguard_kernel_test_main PUBLIC ampguard_kernel_testing)
add_library(ampguard_test_main OBJECT lib/testing/main.cc)
target_link_libraries(ampguard_test_main PUBLIC ampguard_harness ampguard::engines)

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
    target_link_libraries(${target} PRIVATE ampguard_kernel_test_main ampguard_test_digest)
  else()
    target_link_libraries(${target} PRIVATE ampguard_test_main ampguard_test_digest)
    if(name STREQUAL "lib/examples/fine_tune_test")
      target_sources(${target} PRIVATE lib/examples/bert.cc)
    elseif(folder STREQUAL "simulator")
      target_include_directories(${target} PRIVATE simulator/cuda/include)
    endif()
    ampguard_use_libtorch(${target})
  endif()
  ampguard_add_tests(${target} "${name}" ${folder})

  # The sanitizer takes every test of the kernels that runs on a GPU, so that a new kernel cannot be left out.
  file(STRINGS "${source}" on_each_backend REGEX "AMPGUARD_RUN_ON_EACH_BACKEND")
  if(AMPGUARD_CUDA AND AMPGUARD_COMPUTE_SANITIZER AND folder STREQUAL "kernels" AND on_each_backend)
    foreach(tool memcheck racecheck initcheck synccheck)
      add_test(NAME "sanitizer/${name}/${tool}" CONFIGURATIONS Sanitize
               COMMAND "${AMPGUARD_COMPUTE_SANITIZER}" --tool ${tool} --error-exitcode 1 $<TARGET_FILE:${target}>
                       "--gtest_filter=*/cuda" --gtest_fail_if_no_test_selected)
      set_tests_properties("sanitizer/${name}/${tool}" PROPERTIES LABELS sanitizer TIMEOUT 480
                                                                  ENVIRONMENT AMPGUARD_REQUIRE_CUDA=1)
    endforeach()
  endif()
endforeach()

ampguard_sources(sources tools/bench/*.cc)
list(FILTER sources EXCLUDE REGEX "/(ranks|growth|whole_step)\\.cc$")
add_executable(ampguard_bench EXCLUDE_FROM_ALL ${sources})
set_target_properties(ampguard_bench PROPERTIES UNITY_BUILD ON)
# The benchmark also includes CLI11, whose headers lie in the same prefix as nlohmann/json's.
target_include_directories(ampguard_bench SYSTEM PRIVATE "${AMPGUARD_JSON_INCLUDE}")
target_link_libraries(ampguard_bench PRIVATE ampguard ampguard_kernels ampguard_digest)
