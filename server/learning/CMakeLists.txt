reflexd_folder(learning
  SOURCES demonstrations.cc episode_history.cc exploration_stream.cc
          explorations.cc learning_progress.cc learning_settings.cc
          patient_worker.cc
          replica_exchange.cc return_verdict.cc reward_learner.cc
          transition_builder.cc
  PUBLIC reflexd::learn reflexd::rollouts reflexd::training)
