# This file defines what cases and tests are built on, and ampguard_add_cases(), which other projects call too.
# A CTest test is one program on one back end, labelled with its family (or its folder) and the back end. Each leaves
# its records in results/, for tools/gate --results.

find_package(GTest 1.17 CONFIG REQUIRED GLOBAL)
find_package(reproc++ CONFIG REQUIRED GLOBAL)

include("${CMAKE_CURRENT_LIST_DIR}/provenance.cmake")

ampguard_sources(sources kernels/emulator/*.cc kernels/testing/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
ampguard_write_build_settings("${PROJECT_BINARY_DIR}/build_settings.cc")
add_library(ampguard_kernel_testing STATIC ${sources} "${PROJECT_BINARY_DIR}/build_settings.cc")
target_include_directories(ampguard_kernel_testing SYSTEM PUBLIC "${AMPGUARD_JSON_INCLUDE}")
target_compile_options(ampguard_kernel_testing PRIVATE ${AMPGUARD_KERNEL_OPTIONS})
target_link_libraries(ampguard_kernel_testing PUBLIC ampguard_kernels GTest::gmock)
target_link_options(ampguard_kernel_testing PUBLIC "LINKER:--allow-shlib-undefined")

ampguard_add_digest(ampguard_digest)

# This target holds the precompiled header that everything below shares. It is not optimised, since LibTorch does the heavy work.
# TORCH_COPTS in tools/build/rules.bzl explains NDEBUG.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(ampguard_libtorch_headers OBJECT "${PROJECT_BINARY_DIR}/empty.cc")
target_compile_features(ampguard_libtorch_headers PUBLIC cxx_std_20)
target_compile_options(ampguard_libtorch_headers PUBLIC -O0 -DNDEBUG)
target_link_libraries(ampguard_libtorch_headers PUBLIC ampguard::libtorch)
target_precompile_headers(ampguard_libtorch_headers PRIVATE <torch/torch.h>)

function(ampguard_use_libtorch target)
  target_compile_options(${target} PRIVATE -O0 -DNDEBUG -fno-fast-math)
  # torch_library in tools/build/rules.bzl explains this.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>")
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
  add_library(ampguard_simulated_devices STATIC ${sources} lib/distributed/engines/nccl_engine.cc lib/core/internal/cuda_stream.cc)
  target_compile_definitions(ampguard_simulated_devices PRIVATE AMPGUARD_WITH_CUDA)
  target_link_libraries(ampguard_simulated_devices PRIVATE ampguard_simulated_cuda ampguard_mpi)
  ampguard_use_libtorch(ampguard_simulated_devices)
  add_library(ampguard_simulator INTERFACE)
  target_link_libraries(ampguard_simulator INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,ampguard_simulated_devices>")
endif()

ampguard_sources(sources lib/testing/*.cc harness/*.cc harness/loop_runner/*.cc harness/upstream/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(ampguard_harness STATIC ${sources})
set_target_properties(ampguard_harness PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(ampguard_harness PUBLIC ampguard_simulator ampguard_mpi ampguard_kernel_testing reproc++
                                              $<TARGET_OBJECTS:ampguard_digest>)
add_dependencies(ampguard_harness ampguard_digest)
target_compile_definitions(ampguard_harness PRIVATE "AMPGUARD_MPIEXEC=\"${MPIEXEC_EXECUTABLE}\""
                                                    "$<$<BOOL:${AMPGUARD_CUDA}>:AMPGUARD_WITH_CUDA>")
ampguard_use_libtorch(ampguard_harness)
add_library(ampguard_case_main OBJECT harness/main.cc)
target_link_libraries(ampguard_case_main PUBLIC ampguard_harness)
ampguard_use_libtorch(ampguard_case_main)
add_library(ampguard_loop_main OBJECT EXCLUDE_FROM_ALL harness/loop_runner/main.cc)
target_link_libraries(ampguard_loop_main PUBLIC ampguard_harness)
ampguard_use_libtorch(ampguard_loop_main)

# This function sets `variable` to those of a project's cases/*/*.cc that have a line which matches `pattern`.
# tools/build/case_kinds.bzl tells loops and scenarios from other cases in the same way.
function(ampguard_cases_with variable root pattern)
  file(GLOB sources CONFIGURE_DEPENDS "${root}/cases/*/*.cc")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  set(found "")
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" lines REGEX "${pattern}" ENCODING UTF-8)
    if(lines)
      list(APPEND found "${source}")
    endif()
  endforeach()
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# This function compiles a project's scenarios, with the files that have their reports, as one file for its loops.
# The further arguments are libraries that they use.
function(ampguard_add_scenarios target root)
  ampguard_cases_with(sources "${root}" "add_scenario\\(")
  ampguard_cases_with(loops "${root}" "^AMPGUARD_LOOP\\(")
  list(REMOVE_ITEM sources "" ${loops})
  list(TRANSFORM sources REPLACE "\\.[^/]*$" ".cc" OUTPUT_VARIABLE reports)
  list(APPEND sources ${reports})
  list(REMOVE_DUPLICATES sources)
  list(TRANSFORM sources REPLACE "/[^/]*$" "/*.h" OUTPUT_VARIABLE headers)
  list(REMOVE_DUPLICATES headers)
  if(headers)
    file(GLOB headers CONFIGURE_DEPENDS ${headers})
  endif()
  list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE lines)
  list(JOIN lines "" text)
  file(CONFIGURE OUTPUT "${CMAKE_CURRENT_BINARY_DIR}/${target}.cc" CONTENT "@text@" @ONLY)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/${target}.cc")
  ampguard_add_file_hashes(${target} ${sources} ${headers})
  target_include_directories(${target} PRIVATE "${root}")
  target_link_libraries(${target} PRIVATE ampguard_harness ${ARGN})
  ampguard_use_libtorch(${target})
endfunction()
ampguard_add_scenarios(ampguard_scenarios "${PROJECT_SOURCE_DIR}")

# This function registers the program with CTest once it is built, as the program then says which back ends it has tests for.
# Further arguments go to list_tests.cmake.
function(ampguard_add_tests target name labels)
  set(list "${PROJECT_BINARY_DIR}/tests/${target}.cmake")
  add_custom_command(
    TARGET ${target} POST_BUILD
    COMMAND "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:${target}>" "-DNAME=${name}" "-DLABELS=${labels}"
            "-DRESULTS=${PROJECT_BINARY_DIR}/results" "-DLIST=${list}" -DTIMEOUT=300 ${ARGN}
            -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/list_tests.cmake"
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

# This function makes a test of each cases/<family>/<name>.cc of the calling project, together with its <name>.<topic>.cc
# files, and a target record.<family>.<name> that records its golden runs.
# The arguments are libraries that the cases use besides ampguard, and after DATA the files and folders that they read.
function(ampguard_add_cases)
  cmake_parse_arguments(PARSE_ARGV 0 given "" "" DATA)
  set(libraries ${given_UNPARSED_ARGUMENTS})
  set(of_a_loop ampguard_loop_main ampguard_scenarios)
  if(NOT PROJECT_SOURCE_DIR STREQUAL ampguard_SOURCE_DIR)
    ampguard_add_scenarios(ampguard_own_scenarios "${PROJECT_SOURCE_DIR}" ${libraries})
    ampguard_add_digest(ampguard_own_digest --own)
    ampguard_add_file_hashes(ampguard_own_digest ${given_DATA})
    list(APPEND libraries ampguard_own_digest)
    list(APPEND of_a_loop ampguard_own_scenarios)
  endif()
  ampguard_cases_with(loops "${PROJECT_SOURCE_DIR}" "^AMPGUARD_LOOP\\(")
  file(GLOB cases CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/cases" "${PROJECT_SOURCE_DIR}/cases/*/*.cc")
  foreach(source IN LISTS cases)
    cmake_path(GET source PARENT_PATH family)
    if(EXISTS "${PROJECT_SOURCE_DIR}/cases/${family}/BUILD" OR EXISTS "${PROJECT_SOURCE_DIR}/cases/${family}/BUILD.bazel")
      continue()
    endif()
    cmake_path(GET source STEM stem)
    set(name "${family}/${stem}")
    if(NOT "${name}.cc" IN_LIST cases)
      message(FATAL_ERROR "cases/${source} has a dot in its name, so it adds checks to cases/${name}.cc, which does not exist")
    elseif(NOT source STREQUAL "${name}.cc")
      continue()
    endif()
    file(GLOB more_checks CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cases/${name}.*.cc")
    string(REPLACE "/" "." dotted "${name}")
    add_executable(case.${dotted} "${PROJECT_SOURCE_DIR}/cases/${source}" ${more_checks})
    file(GLOB files LIST_DIRECTORIES false CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cases/${name}.*" "${PROJECT_SOURCE_DIR}/cases/${family}/*.h")
    ampguard_add_file_hashes(case.${dotted} ${files})
    target_include_directories(case.${dotted} PRIVATE "${PROJECT_SOURCE_DIR}")
    ampguard_use_libtorch(case.${dotted})
    if("${PROJECT_SOURCE_DIR}/cases/${source}" IN_LIST loops)
      target_link_libraries(case.${dotted} PRIVATE ${of_a_loop} ${libraries})
      # Each scenario has a time limit of its own, and on a GPU it starts CUDA anew.
      ampguard_add_tests(case.${dotted} "${name}" "cases;${family}" -DTIMEOUT=3600)
      continue()
    endif()
    target_link_libraries(case.${dotted} PRIVATE ampguard_case_main ${libraries})
    ampguard_add_tests(case.${dotted} "${name}" "cases;${family}")
    add_custom_target(record.${dotted} COMMAND case.${dotted} --record WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
  endforeach()
endfunction()
