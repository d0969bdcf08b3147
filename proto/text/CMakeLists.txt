reflexd_folder(proto_text
  SOURCES model_settings.cc values.cc
  PUBLIC reflexd::base reflexd::proto
  PRIVATE absl::time)
