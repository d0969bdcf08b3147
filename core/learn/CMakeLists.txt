reflexd_folder(learn
  SOURCES distribution.cc frozen_policy.cc graph_queries.cc head.cc mlp.cc
          network.cc numbers.cc ppo.cc ppo_actor.cc ppo_critic.cc ppo_graphs.cc
          ppo_parts.cc ppo_policy.cc ppo_tuning.cc replay_buffer.cc rollout.cc
          running_normalizer.cc sac.cc sac_parts.cc sac_policy.cc sac_tuning.cc
          sac_update.cc settings.cc untrained.cc
  PUBLIC reflexd::train absl::flat_hash_map)
