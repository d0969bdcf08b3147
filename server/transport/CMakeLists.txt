reflexd_folder(transport
  SOURCES acceptor.cc address.cc arrival_meter.cc call_memory.cc
          connection_table.cc event_loop.cc fair_budget.cc fair_pool.cc
          library_logs.cc message_guard.cc rhythm.cc route_metrics.cc
          router.cc rpc_server.cc server_call.cc server_socket.cc
          shared_call.cc shared_door.cc tls_credentials.cc turn_queue.cc wire.cc
  PUBLIC reflexd::access reflexd::shared_memory absl::flat_hash_map
         protobuf::libprotobuf
  PRIVATE reflexd::standard_proto PkgConfig::grpc absl::synchronization
          $<TARGET_NAME_IF_EXISTS:absl::log_initialize>
          $<TARGET_NAME_IF_EXISTS:absl::log_sink_registry>)
