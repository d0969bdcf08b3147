reflexd_folder(devices
  SOURCES devices.cc
  PUBLIC reflexd::plan
  PRIVATE reflexd::cpu)
