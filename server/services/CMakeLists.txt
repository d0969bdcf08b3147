reflexd_folder(services
  SOURCES convert.cc describe.cc frame_reader.cc health_service.cc
          inference_service.cc models_service.cc reflection_service.cc
          report_reader.cc training_service.cc
  PUBLIC reflexd::experience reflexd::replay reflexd::rollouts
         reflexd::training reflexd::transport
  PRIVATE reflexd::standard_proto)
