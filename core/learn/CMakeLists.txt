reflexd_folder(learn
  SOURCES distribution.cc ppo.cc ppo_actor.cc ppo_critic.cc ppo_graphs.cc
          ppo_parts.cc ppo_policy.cc ppo_tuning.cc rollout.cc untrained.cc
          head.cc mlp.cc network.cc numbers.cc running_normalizer.cc
          settings.cc
  PUBLIC reflexd::train absl::flat_hash_map)
target_sources(reflexd_learn PRIVATE
  frozen_policy.cc replay.cc sac.cc sac_parts.cc sac_policy.cc sac_tuning.cc
  sac_update.cc)
