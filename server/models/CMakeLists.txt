reflexd_folder(models
  SOURCES action_port.cc episode_runner.cc evaluation.cc explorer.cc
          fleet_moments.cc gatherer.cc guard_settings.cc guards.cc
          input_features.cc inputs.cc joint_order.cc model.cc
          observation_sample.cc packed_elements.cc state_origin.cc version.cc
  PUBLIC reflexd::devices reflexd::formats reflexd::frames reflexd::observe
  PRIVATE reflexd::cpu reflexd::train absl::flat_hash_map)
