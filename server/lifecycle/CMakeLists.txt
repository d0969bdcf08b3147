reflexd_folder(lifecycle
  SOURCES analysis.cc catalog.cc download.cc drained_sessions.cc
          layer_reports.cc normalization.cc saved_sessions.cc settings.cc
          start_up.cc stored_models.cc transfer.cc upload.cc versions.cc
          action_trial.cc automatic_normalization.cc bounded_update.cc
          normalization_report.cc revisions.cc
  PUBLIC reflexd::sessions reflexd::store reflexd::stored_proto
  PRIVATE reflexd::cpu reflexd::exports reflexd::train)
