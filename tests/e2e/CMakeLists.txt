reflexd_folder(e2e_harness
  SOURCES harness.cc process.cc relay.cc
  PUBLIC reflexd::test_support)
target_compile_definitions(reflexd_e2e_harness
  PRIVATE REFLEXD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(reflexd_e2e_harness reflexd)

reflexd_folder(e2e_client
  SOURCES client.cc model_client.cc
  PUBLIC reflexd::base reflexd::proto reflexd::standard_proto
  PRIVATE reflexd::client)

reflexd_test(e2e_test
  SOURCES cpp_client_test.cc demo_test.cc inference_test.cc operation_test.cc
  DEPS counted_allocations reflexd::client reflexd::e2e_harness
       reflexd::e2e_client reflexd::formats)
add_dependencies(e2e_test cartpole_demo reflexctl)

reflexd_test(cli_test
  SOURCES cli_lifecycle_test.cc cli_test.cc time_range_test.cc
  DEPS reflexd::cli reflexd::e2e_harness absl::time)
add_dependencies(cli_test reflexctl)

reflexd_test(lifecycle_test
  SOURCES durability_test.cc lifecycle.cc normalization_test.cc onnx_test.cc
          training_test.cc versions_test.cc
  DEPS reflexd::e2e_harness reflexd::e2e_client reflexd::onnx_file
       reflexd::rltools_file reflexd::arrays)
target_compile_definitions(lifecycle_test
  PRIVATE REFLEXD_EMULATED_MODULE="$<TARGET_FILE:reflexd_cuda_emulated>")
add_dependencies(lifecycle_test reflexctl reflexd_cuda_emulated)

add_executable(test_robots robots.cc)
target_link_libraries(test_robots PRIVATE reflexd::client)
add_executable(scripted_robot scripted_robot.cc)
target_link_libraries(scripted_robot PRIVATE reflexd::client)
add_executable(chunk_robot chunk_robot.cc)
target_link_libraries(chunk_robot PRIVATE reflexd::client)
