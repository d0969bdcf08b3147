reflexd_folder(training
  SOURCES compute_gradients.cc datasets.cc job.cc job_record.cc job_run.cc
          jobs.cc publishing.cc recording_download.cc training_settings.cc
  PUBLIC reflexd::lifecycle reflexd::train)
