# All of the backend that does not need the toolkit.
reflexd_folder(cuda
  SOURCES assemble_sums.cc assemble_windows.cc assembler.cc attention.cc
          cuda_backend.cc device.cc device_slab.cc dnn_plans.cc engine.cc
          lane.cc launches.cc lower.cc queue.cc recurrence.cc
          resident_program.cc runner.cc schedule.cc shared_library.cc
  PUBLIC reflexd::devices absl::function_ref
  PRIVATE ${CMAKE_DL_LIBS})

if(NOT REFLEXD_HAVE_CUDA)
  return()
endif()

if(REFLEXD_CUDNN_INCLUDE)
  add_library(reflexd_cudnn STATIC cudnn.cc cudnn_attention.cc cudnn_rnn.cc)
  target_include_directories(reflexd_cudnn
    SYSTEM PUBLIC "${REFLEXD_CUDNN_INCLUDE}" ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(reflexd_cudnn PUBLIC reflexd::cuda)
endif()

function(reflexd_nvidia_module target file_name)
  reflexd_cuda_module(${target} ${file_name}
    cublas_lt.cc kernels.cu module.cc nvidia_runtime.cc)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static absl::cleanup)
  if(TARGET reflexd_cudnn)
    target_link_libraries(${target} PRIVATE reflexd_cudnn)
  else()
    target_sources(${target} PRIVATE cudnn_absent.cc)
  endif()
endfunction()

reflexd_nvidia_module(reflexd_cuda_module reflexd_cuda)
add_dependencies(reflexd_modules reflexd_cuda_module)

# For `./dev gpu-bundle --arch`: the same with code for one GPU.
if(REFLEXD_BUNDLE_ARCHITECTURE)
  reflexd_nvidia_module(reflexd_cuda_bundled reflexd_cuda_bundled)
  set_target_properties(reflexd_cuda_bundled PROPERTIES EXCLUDE_FROM_ALL ON
    CUDA_ARCHITECTURES ${REFLEXD_BUNDLE_ARCHITECTURE}-real
    EXPORT_COMPILE_COMMANDS OFF)
endif()
