# Finds the CUDA toolkit and sets REFLEXD_HAVE_CUDA.

option(REFLEXD_CUDA "Build the CUDA backend if CUDA 12 or 13 is found" ON)

# The modules that reflexd loads at run time.
add_custom_target(reflexd_modules)

# reflexd_cuda_module(target file_name sources...) makes lib<file_name>.so: the
# backend over some Runtime. It exports its entry point and nothing else.
function(reflexd_cuda_module target file_name)
  set(exports "${PROJECT_SOURCE_DIR}/core/cuda/module.map")
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE reflexd::cuda)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}")
  if(NOT REFLEXD_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file_name} LINK_DEPENDS "${exports}" LINKER_LANGUAGE CXX
    UNITY_BUILD OFF)
endfunction()

set(REFLEXD_HAVE_CUDA OFF)
if(NOT REFLEXD_CUDA)
  return()
endif()

find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_VERSION_MAJOR MATCHES "^1[23]$")
  message(STATUS "CUDA backend: off, as CUDA 12 or 13 was not found")
  return()
endif()
find_path(REFLEXD_CUBLASLT_INCLUDE cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT REFLEXD_CUBLASLT_INCLUDE OR NOT TARGET CUDA::cudart_static)
  message(STATUS "CUDA backend: off, as the toolkit lacks cublasLt.h or cudart")
  return()
endif()

# Only the headers: the module loads the library when a model needs it.
function(reflexd_has_cudnn_9 result folder)
  file(STRINGS "${folder}/cudnn_version.h" found REGEX "define CUDNN_MAJOR 9$")
  if(NOT found)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_path(REFLEXD_CUDNN_INCLUDE cudnn_version.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} VALIDATOR reflexd_has_cudnn_9)
if(NOT REFLEXD_CUDNN_INCLUDE)
  message(STATUS "CUDA backend: no convolutions, as cuDNN 9 was not found; "
                 "REFLEXD_CUDNN_INCLUDE names its headers' folder")
endif()

# nvcc may be off the PATH, or too old for the host's compiler.
if(NOT DEFINED ENV{CUDACXX})
  set(ENV{CUDACXX} "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # So that the next run tries again.
  message(WARNING "CUDA backend: off, as $ENV{CUDACXX} cannot compile a test "
                  "program. Set CUDAHOSTCXX to a compiler that it supports.")
  return()
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # One without "-real" also carries PTX, for the driver of a newer GPU.
  if(CMAKE_BUILD_TYPE STREQUAL "Release")
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 87-real 89-real 90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)  # Blackwell
    endif()
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75)
  endif()
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # The module names it itself.
enable_language(CUDA)

# Line numbers are for compute-sanitizer's reports, and cost no speed.
set(cuda_flags -lineinfo -Xptxas=--warn-on-spills)
if(REFLEXD_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

set(REFLEXD_HAVE_CUDA ON)
message(STATUS "CUDA backend: CUDA ${CUDAToolkit_VERSION}, "
               "architectures ${CMAKE_CUDA_ARCHITECTURES}")
