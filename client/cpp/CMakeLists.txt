reflexd_folder(client
  SOURCES channel.cc
  PUBLIC reflexd::proto absl::status absl::statusor absl::strings absl::str_format)
