# Unlike the rest of the tests, this is where the time goes.
add_compile_options(-O2)

reflexd_folder(emulator
  SOURCES address_space.cc dnn.cc dnn_attention.cc dnn_convolution.cc
          dnn_norm.cc dnn_pool.cc dnn_rnn.cc emulator.cc fiber.cc grid.cc
          host_kernels.cc matmul.cc operands.cc
  PUBLIC reflexd::cuda)
target_compile_definitions(reflexd_emulator PRIVATE
  REFLEXD_KERNELS_NAME=RealKernels)
# Fibers switch stacks behind the back of a hardware shadow stack.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set_source_files_properties(fiber.cc PROPERTIES
    COMPILE_OPTIONS -fcf-protection=none)
endif()

reflexd_cuda_module(reflexd_cuda_emulated reflexd_cuda_emulated module.cc)
target_link_libraries(reflexd_cuda_emulated PRIVATE reflexd::emulator)
set_target_properties(reflexd_cuda_emulated PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/lib")

# reflexd::mutants holds the real kernels, each time with one mistake put in.
add_library(reflexd_mutants INTERFACE)
add_library(reflexd::mutants ALIAS reflexd_mutants)
function(reflexd_mutant name file right wrong)
  set(source "${PROJECT_SOURCE_DIR}/core/cuda/${file}")
  set(overlay "${CMAKE_CURRENT_BINARY_DIR}/${name}.include")
  set(output "${overlay}/core/cuda/${file}")
  add_custom_command(OUTPUT "${output}"
    COMMAND "${CMAKE_COMMAND}" "-DSOURCE=${source}" "-DOUTPUT=${output}"
            "-DRIGHT=${right}" "-DWRONG=${wrong}"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/mutate.cmake"
    DEPENDS "${source}" mutate.cmake VERBATIM)
  add_library(${name} STATIC host_kernels.cc "${output}")
  # A wild address is for the emulator to catch.
  target_compile_options(${name} PRIVATE -O0 -fno-sanitize=pointer-overflow)
  target_compile_definitions(${name} PRIVATE REFLEXD_KERNELS_NAME=${name})
  target_include_directories(${name} BEFORE PRIVATE "${overlay}")
  target_link_libraries(${name} PRIVATE reflexd::emulator)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(reflexd_mutants INTERFACE ${name})
endfunction()

reflexd_mutant(KernelsWithoutABarrier kernels-inl.h
  "if (op.barrier)" "if (op.barrier && op.code != Code::kOutput)")
reflexd_mutant(KernelsOffByOneInTheRows kernels-inl.h
  "row >= tile.rows" "row >= tile.rows - 1")
reflexd_mutant(KernelsOffByOneInAGate gates-inl.h
  "Load(a + gate * width)" "Load(a + gate * width + 1)")
