reflexd_folder(experience
  SOURCES experience_log.cc
  PUBLIC reflexd::lifecycle)
