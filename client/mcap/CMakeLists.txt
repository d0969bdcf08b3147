reflexd_folder(mcap
  SOURCES mcap_writer.cc recording_file.cc step_schema.cc
  PUBLIC reflexd::arrays reflexd::proto)
