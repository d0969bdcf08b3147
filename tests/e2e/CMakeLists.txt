reflexd_folder(e2e_harness
  SOURCES harness.cc process.cc
  PUBLIC reflexd::test_support)
target_compile_definitions(reflexd_e2e_harness
  PRIVATE REFLEXD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_dependencies(reflexd_e2e_harness reflexd)

reflexd_test(e2e_test
  SOURCES cli_test.cc client.cc demo_test.cc inference_test.cc operation_test.cc
  DEPS reflexd::e2e_harness reflexd::formats reflexd::proto
       reflexd::standard_proto)
add_dependencies(e2e_test cartpole_demo reflexctl)
