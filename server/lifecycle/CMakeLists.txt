reflexd_folder(lifecycle
  SOURCES catalog.cc download.cc drained_sessions.cc normalization.cc saved_sessions.cc settings.cc
          start_up.cc stored_models.cc transfer.cc upload.cc versions.cc
  PUBLIC reflexd::sessions reflexd::store reflexd::stored_proto)
