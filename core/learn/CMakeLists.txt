reflexd_folder(learn
  SOURCES head.cc mlp.cc network.cc numbers.cc running_normalizer.cc
          settings.cc
  PUBLIC reflexd::train)
target_sources(reflexd_learn PRIVATE
  frozen_policy.cc replay.cc sac.cc sac_parts.cc sac_policy.cc sac_tuning.cc
  sac_update.cc)
