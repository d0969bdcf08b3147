reflexd_folder(training
  SOURCES compute_gradients.cc datasets.cc hold_rules.cc job.cc job_commands.cc
          job_course.cc job_record.cc jobs.cc parent_comparison.cc publishing.cc
          supervised_learner.cc training_settings.cc
  PUBLIC reflexd::lifecycle reflexd::train)
