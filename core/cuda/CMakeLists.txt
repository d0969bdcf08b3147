# All of the backend that does not need the toolkit.
reflexd_folder(cuda
  SOURCES cuda_backend.cc device.cc device_slab.cc lane.cc launches.cc
          program.cc resident_program.cc schedule.cc
  PUBLIC reflexd::devices absl::function_ref)

if(REFLEXD_HAVE_CUDA)
  reflexd_cuda_module(reflexd_cuda_module reflexd_cuda
    cublas_lt.cc kernels.cu module.cc nvidia_runtime.cc)
  target_link_libraries(reflexd_cuda_module
    PRIVATE CUDA::cudart_static absl::cleanup ${CMAKE_DL_LIBS})
  add_dependencies(reflexd_modules reflexd_cuda_module)
endif()
