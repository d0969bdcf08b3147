reflexd_folder(client
  SOURCES call.cc channel.cc
  PUBLIC reflexd::proto absl::status absl::statusor absl::strings absl::str_format)
