# The servers that Reflexd is measured against.

reflexd_benchmark(echo_server PkgConfig::grpc absl::synchronization)

if(TARGET onnxruntime)
  reflexd_benchmark(onnx_server onnxruntime reflexd::proto absl::synchronization)

  add_library(triton_backend MODULE EXCLUDE_FROM_ALL triton_backend.cc)
  reflexd_expose_headers(triton_backend)
  target_link_libraries(triton_backend PRIVATE onnxruntime)
  add_dependencies(benchmarks triton_backend)
endif()
