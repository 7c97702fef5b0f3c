# These functions write down what a program is built from and with, for its results. tools/build has the same for Bazel.

# This function adds a library with a digest that tools/build/source_digest works out anew in each build.
function(ampguard_add_digest target)
  set(source "${CMAKE_CURRENT_BINARY_DIR}/${target}.cc")
  add_custom_target(
    ${target}_source
    COMMAND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/build/source_digest" ${ARGN} "${source}"
    BYPRODUCTS "${source}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    VERBATIM)
  add_library(${target} OBJECT "${source}")
  add_dependencies(${target} ${target}_source)
endfunction()

# This function makes the target link the hashes of the further arguments, which are files or folders of the project.
function(ampguard_add_file_hashes target)
  set(whose own)
  if(PROJECT_SOURCE_DIR STREQUAL ampguard_SOURCE_DIR)
    set(whose our)
  endif()
  set(paths "")
  set(files "")
  foreach(path IN LISTS ARGN)
    cmake_path(ABSOLUTE_PATH path NORMALIZE)
    cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${path}" is_inside)
    if(NOT is_inside OR NOT EXISTS "${path}")
      message(FATAL_ERROR "ampguard: '${path}' is no file or folder inside ${PROJECT_SOURCE_DIR}")
    elseif(IS_DIRECTORY "${path}")
      file(GLOB_RECURSE inside CONFIGURE_DEPENDS "${path}/*")
      list(APPEND files ${inside})
    endif()
    list(APPEND files "${path}")
    cmake_path(RELATIVE_PATH path BASE_DIRECTORY "${PROJECT_SOURCE_DIR}")
    string(APPEND paths "${path}\n")
  endforeach()
  set(stem "${CMAKE_CURRENT_BINARY_DIR}/hashes/${target}")
  file(CONFIGURE OUTPUT "${stem}.txt" CONTENT "@paths@" @ONLY)
  # A file that is moved into a folder keeps its old date, so the names count too.
  file(CONFIGURE OUTPUT "${stem}.names" CONTENT "@files@" @ONLY)
  add_custom_command(
    OUTPUT "${stem}.cc"
    COMMAND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/build/file_hashes" ${whose} "${PROJECT_SOURCE_DIR}" "${stem}.txt" "${stem}.cc"
    DEPENDS "${stem}.txt" "${stem}.names" ${files}
    VERBATIM)
  set_source_files_properties("${stem}.cc" PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
  target_sources(${target} PRIVATE "${stem}.cc")
endfunction()

function(ampguard_write_build_settings source)
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  set(flags "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}} ${CMAKE_EXE_LINKER_FLAGS}")
  separate_arguments(flags UNIX_COMMAND "${flags}")
  get_directory_property(of_the_project COMPILE_OPTIONS)
  list(APPEND flags ${of_the_project})
  list(JOIN flags "\n" flags)
  set(options "")
  foreach(name CMAKE_CXX_COMPILER CMAKE_BUILD_TYPE CMAKE_CXX_FLAGS CMAKE_CXX_FLAGS_${type} CMAKE_EXE_LINKER_FLAGS CMAKE_PREFIX_PATH
               LIBTORCH_ROOT AMPGUARD_MPI_ROOT AMPGUARD_CUDA CMAKE_CUDA_ARCHITECTURES)
    if(${name})
      string(APPEND options "-D${name}=${${name}}\n")
    endif()
  endforeach()
  set(system cmake)
  set(variables "")
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/build/build_settings.cc.in" "${source}" @ONLY)
endfunction()
