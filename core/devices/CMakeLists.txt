reflexd_folder(devices
  SOURCES cuda_module.cc devices.cc jumps.cc sample_inputs.cc self_check.cc
          timing.cc
  PUBLIC reflexd::plan
  PRIVATE reflexd::cpu absl::cleanup ${CMAKE_DL_LIBS})
target_compile_definitions(reflexd_devices
  PUBLIC REFLEXD_MODULE_VERSION="${PROJECT_VERSION}")
