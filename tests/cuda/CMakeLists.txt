add_subdirectory(emulator)

reflexd_test(cuda_test
  SOURCES device_test.cc dnn_test.cc emulated_test.cc emulator_test.cc
          onnx_test.cc placement_test.cc primitive_cases.cc primitive_test.cc
          recurrence_test.cc training_test.cc
  DEPS reflexd::backend_suite reflexd::cpu reflexd::emulator reflexd::formats
       reflexd::mutants)
add_dependencies(cuda_test reflexd_cuda_emulated)
if(TARGET reflexd_cuda_module)
  add_dependencies(cuda_test reflexd_cuda_module)
endif()
reflexd_expose_headers(cuda_test)
if(TARGET reflexd_cudnn)
  target_sources(cuda_test PRIVATE cudnn_test.cc)
  target_link_libraries(cuda_test PRIVATE reflexd_cudnn)
endif()

if(NOT REFLEXD_CORE_ONLY)
  reflexd_test(cuda_served_test
    SOURCES served_test.cc sessions_test.cc
    DEPS reflexd::cpu reflexd::devices reflexd::e2e_client reflexd::e2e_harness
         reflexd::emulator reflexd::formats reflexd::sessions)
  reflexd_expose_headers(cuda_served_test)
  add_dependencies(cuda_served_test reflexd_cuda_emulated reflexd_modules)
endif()
