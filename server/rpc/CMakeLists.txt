reflexd_folder(rpc
  SOURCES convert.cc describe.cc event_loop.cc health_service.cc
          inference_service.cc message_guard.cc models_service.cc 
          reflection_service.cc router.cc rpc_server.cc server_call.cc
          tls_credentials.cc training_service.cc
  PUBLIC reflexd::access reflexd::training
  PRIVATE reflexd::standard_proto absl::synchronization)
