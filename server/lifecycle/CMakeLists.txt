reflexd_folder(lifecycle
  SOURCES analysis.cc catalog.cc directory_stamp.cc download.cc guard_fit.cc
          stored_session_source.cc
          layer_reports.cc normalization.cc saved_sessions.cc settings.cc
          receipts.cc
          start_up.cc stored_models.cc transfer.cc upload.cc versions.cc
          action_trial.cc automatic_normalization.cc bounded_update.cc
          normalization_report.cc revisions.cc rollout_changes.cc
  PUBLIC reflexd::sessions reflexd::store reflexd::stored_proto
  PRIVATE reflexd::cpu reflexd::exports reflexd::train)
