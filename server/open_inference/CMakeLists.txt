reflexd_folder(open_inference
  SOURCES infer_handler.cc metadata.cc parameters.cc service.cc statistics.cc
          tensors.cc
  PRIVATE reflexd::open_inference_proto reflexd::services)
target_compile_definitions(reflexd_open_inference
  PRIVATE REFLEXD_VERSION="${PROJECT_VERSION}")
