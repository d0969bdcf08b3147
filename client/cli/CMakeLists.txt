reflexd_folder(cli
  SOURCES analysis_view.cc analyze_command.cc bench_command.cc
          checkpoint_commands.cc command.cc connection.cc file_commands.cc
          frame_arguments.cc health_command.cc job_commands.cc job_start.cc
          job_view.cc learn_command.cc model_columns.cc model_commands.cc
          model_info.cc model_settings.cc normalization_commands.cc
          normalization_view.cc output.cc output_file.cc progress.cc
          recording_command.cc replay_command.cc replay_view.cc
          rollout_commands.cc rollout_view.cc saved_session_commands.cc
          session_commands.cc step_command.cc text_plot.cc time_range.cc
          top_command.cc top_figures.cc top_reading.cc top_tables.cc
          train_command.cc training_data.cc values.cc version_commands.cc
  PUBLIC reflexd::client reflexd::formats
  PRIVATE reflexd::exports reflexd::standard_proto
          reflexd::arrays reflexd::load reflexd::mcap reflexd::saved absl::time
          nlohmann_json::nlohmann_json)
# Commands spend their time in the libraries above, and this builds faster. With
# -O0, the linker would give those libraries unoptimized copies of std::string.
target_compile_options(reflexd_cli PRIVATE -O1)

add_executable(reflexctl main.cc)
target_link_libraries(reflexctl PRIVATE reflexd::cli CLI11::CLI11)
target_compile_definitions(reflexctl PRIVATE REFLEXD_VERSION="${PROJECT_VERSION}")
target_compile_options(reflexctl PRIVATE -O1)
