reflexd_folder(rollouts
  SOURCES canary_watch.cc comparison.cc outcome_stream.cc rollouts.cc
          shadow_runner.cc shadows.cc student_t.cc verdict.cc
  PUBLIC reflexd::experience absl::node_hash_map)
