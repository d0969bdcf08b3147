reflexd_folder(cli
  SOURCES bench_command.cc command.cc connection.cc file_commands.cc
          model_commands.cc model_info.cc output.cc session_commands.cc values.cc
  PUBLIC reflexd::client reflexd::formats
  PRIVATE reflexd::load absl::time nlohmann_json::nlohmann_json)

add_executable(reflexctl main.cc)
target_link_libraries(reflexctl PRIVATE reflexd::cli CLI11::CLI11)
target_compile_definitions(reflexctl PRIVATE REFLEXD_VERSION="${PROJECT_VERSION}")
# Arguments are parsed once, and optimizing CLI11 doubles its compile time.
target_compile_options(reflexctl PRIVATE -O0)
