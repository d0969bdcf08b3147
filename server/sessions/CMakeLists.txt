reflexd_folder(sessions
  SOURCES admission.cc backlog.cc batch_runner.cc dispatcher.cc
          dispatcher_metrics.cc evaluation_queue.cc fingerprint.cc quota.cc
          recorder.cc session_table.cc state_token.cc step_job.cc step_rules.cc
          stepper.cc stepper_sessions.cc
  PUBLIC reflexd::models absl::flat_hash_map absl::inlined_vector
  PRIVATE PkgConfig::xxhash)
