reflexd_folder(load
  SOURCES histogram.cc load.cc unary_pipe.cc worker.cc
  PUBLIC reflexd::client
  PRIVATE absl::str_format absl::synchronization Threads::Threads)
