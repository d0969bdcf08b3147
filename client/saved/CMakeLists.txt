reflexd_folder(saved
  SOURCES rltools_sessions.cc rltools_state.cc session_file.cc
  PUBLIC reflexd::base reflexd::proto
  PRIVATE reflexd::exports hdf5_library)
