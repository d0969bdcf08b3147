reflexd_folder(sessions
  SOURCES action_kind.cc admission.cc backlog.cc batch_runner.cc commit.cc
          dispatcher.cc dispatcher_metrics.cc evaluation_queue.cc fingerprint.cc
          exploring_feed.cc pacer.cc
          gathered_steps.cc hold_back.cc outcome_tally.cc outcomes.cc quota.cc
          recorder.cc replay.cc replica_lookup.cc session_manager.cc
          session_table.cc shadow_feed.cc state_token.cc step_checks.cc
          step_endpoint.cc step_guards.cc step_job.cc step_observer.cc
          step_queue.cc step_reply.cc step_rules.cc step_scan.cc stepper.cc
          token_schedule.cc version_choice.cc
  PUBLIC reflexd::access reflexd::models absl::flat_hash_map
         absl::inlined_vector
  PRIVATE PkgConfig::xxhash)
# At the sanitizers' -Og, GCC fails on what xxHash tells it always to inline.
target_compile_definitions(reflexd_sessions
  PRIVATE $<$<CONFIG:Sanitize>:XXH_NO_INLINE_HINTS=1>)
