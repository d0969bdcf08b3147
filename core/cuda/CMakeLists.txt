# All of the backend that does not need the toolkit.
reflexd_folder(cuda
  SOURCES assemble_sums.cc assemble_windows.cc assembler.cc attention.cc
          cuda_backend.cc device.cc device_slab.cc engine.cc lane.cc launches.cc
          lower.cc queue.cc recurrence.cc resident_program.cc runner.cc
          schedule.cc shared_library.cc
  PUBLIC reflexd::devices absl::function_ref
  PRIVATE ${CMAKE_DL_LIBS})

if(NOT REFLEXD_HAVE_CUDA)
  return()
endif()

reflexd_cuda_module(reflexd_cuda_module reflexd_cuda
  cublas_lt.cc kernels.cu module.cc nvidia_runtime.cc)
target_link_libraries(reflexd_cuda_module
  PRIVATE CUDA::cudart_static absl::cleanup)
add_dependencies(reflexd_modules reflexd_cuda_module)

if(REFLEXD_CUDNN_INCLUDE)
  add_library(reflexd_cudnn STATIC cudnn.cc cudnn_attention.cc cudnn_rnn.cc)
  target_include_directories(reflexd_cudnn
    SYSTEM PUBLIC "${REFLEXD_CUDNN_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(reflexd_cudnn PUBLIC reflexd::cuda)
  target_link_libraries(reflexd_cuda_module PRIVATE reflexd_cudnn)
else()
  target_sources(reflexd_cuda_module PRIVATE cudnn_absent.cc)
endif()
