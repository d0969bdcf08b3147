reflexd_folder(load
  SOURCES histogram.cc load.cc worker.cc
  PUBLIC absl::status absl::statusor
  PRIVATE reflexd::client Threads::Threads)
