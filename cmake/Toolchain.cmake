# Compiler and linker settings for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# Headers take most of the compile time, so a target's files are compiled
# together. Names in anonymous namespaces must be unique within a target.
option(CMAKE_UNITY_BUILD "Compile each target's files together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# NDEBUG matches the distribution's libraries, whose layouts depend on it.
set(CMAKE_CXX_FLAGS_SANITIZE "-Og -g1 -DNDEBUG -fno-omit-frame-pointer")

# Contraction is off so that a row's bits never depend on which instance of a
# kernel the compiler chose to fuse a multiply and an add in.
set(cxx_flags -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
    -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 raises these inside std::vector and std::string, on correct code.
  list(APPEND cxx_flags -Wno-free-nonheap-object -Wno-restrict)
  if(REFLEXD_SANITIZE STREQUAL thread)
    # It does not follow fences. Ours order memory that another process shares.
    list(APPEND cxx_flags -Wno-tsan)
  endif()
endif()
if(REFLEXD_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(REFLEXD_SANITIZE)
  list(APPEND cxx_flags -fsanitize=${REFLEXD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${REFLEXD_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
add_link_options(LINKER:--as-needed)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()
