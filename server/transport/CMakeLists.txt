reflexd_folder(transport
  SOURCES address.cc event_loop.cc message_guard.cc router.cc rpc_server.cc
          server_call.cc tls_credentials.cc
  PUBLIC reflexd::access protobuf::libprotobuf
  PRIVATE reflexd::standard_proto PkgConfig::grpc absl::synchronization)
