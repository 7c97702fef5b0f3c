# Defines ampguard::libtorch and AMPGUARD_LIBTORCH_VERSION. Installed with the package too.
#
# It takes the LibTorch of an earlier find_package(Torch), or LIBTORCH_ROOT, or one on CMAKE_PREFIX_PATH. It does not
# call find_package(Torch) itself, which for a CUDA build wants a whole toolkit and guesses architectures from a GPU.

function(ampguard_find_libtorch with_cuda)
  if(TARGET ampguard::libtorch)
    return()
  endif()
  set(chosen "${LIBTORCH_ROOT}")
  if(TORCH_INSTALL_PREFIX)
    set(chosen "${TORCH_INSTALL_PREFIX}")
  elseif(NOT chosen)
    set(chosen "$ENV{LIBTORCH_ROOT}")
  endif()
  if(chosen)
    set(search PATHS "${chosen}" NO_DEFAULT_PATH)
  endif()
  find_library(found_torch_cpu torch_cpu ${search} PATH_SUFFIXES lib libtorch/lib torch/lib NO_CACHE)
  cmake_path(GET found_torch_cpu PARENT_PATH lib)
  cmake_path(GET lib PARENT_PATH root)
  set(api "${root}/include/torch/csrc/api/include")
  if(NOT found_torch_cpu OR NOT EXISTS "${api}/torch/version.h")
    message(FATAL_ERROR "ampguard: no LibTorch was found (LIBTORCH_ROOT is '${chosen}'). Set LIBTORCH_ROOT to an "
                        "unpacked LibTorch archive, a conda prefix, or a wheel's site-packages/torch.")
  endif()
  set(LIBTORCH_ROOT "${root}" CACHE PATH "An unpacked LibTorch archive, a conda prefix, or a wheel's torch folder")

  file(GLOB version_headers "${api}/torch/version.h" "${root}/include/torch/headeronly/version.h")
  foreach(header IN LISTS version_headers)
    file(READ "${header}" text)
    if(text MATCHES "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)")
      set(version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
    endif()
  endforeach()
  if(NOT version VERSION_GREATER_EQUAL 2.10)
    message(FATAL_ERROR "ampguard: ${root} holds LibTorch ${version}; ampguard needs 2.10 or later.")
  elseif(version VERSION_GREATER 2.16)
    message(WARNING "ampguard: ${root} holds LibTorch ${version}; ampguard has been tested up to 2.16.")
  endif()
  set(AMPGUARD_LIBTORCH_VERSION "${version}" CACHE INTERNAL "")

  find_package(Threads REQUIRED)
  set(libraries "${lib}/libtorch_cpu.so" "${lib}/libc10.so" Threads::Threads)
  if(with_cuda)
    if(NOT EXISTS "${lib}/libtorch_cuda.so")
      message(FATAL_ERROR "ampguard: CUDA needs a CUDA build of LibTorch, and ${root} has no lib/libtorch_cuda.so.")
    endif()
    find_package(CUDAToolkit REQUIRED)
    # Nothing calls into libtorch_cuda by name: loading it is what registers the CUDA operators and brings cuDNN.
    list(APPEND libraries "-Wl,--push-state,--no-as-needed,\"${lib}/libtorch_cuda.so\",--pop-state"
         "${lib}/libc10_cuda.so" CUDA::cudart)
  endif()

  add_library(ampguard::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(ampguard::libtorch INTERFACE "${root}/include" "${api}")
  target_link_libraries(ampguard::libtorch INTERFACE ${libraries})
  # LibTorch finds its own dependencies at run time, and they may be newer than the linker's.
  target_link_options(ampguard::libtorch INTERFACE "LINKER:--allow-shlib-undefined")
  # LibTorch is built by GCC, and clang 18 changed how it mangles some of the templates that LibTorch exports.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
    target_compile_options(ampguard::libtorch INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fclang-abi-compat=17>")
  endif()
endfunction()
