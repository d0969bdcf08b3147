reflexd_folder(client
  SOURCES call_queue.cc chunk_schedule.cc chunk_session.cc client.cc
          credentials.cc episodes.cc grpc_pipe.cc input_history.cc
          models.cc onnx_bundle.cc reports.cc session.cc shared_pipe.cc
          step_stream.cc tensors.cc transport.cc wire.cc
  PUBLIC reflexd::proto absl::span absl::status absl::statusor
  PRIVATE absl::base absl::cleanup absl::strings absl::str_format
          Threads::Threads $<BUILD_INTERFACE:reflexd::shared_memory>)
target_include_directories(reflexd_client
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_features(reflexd_client INTERFACE cxx_std_17)
