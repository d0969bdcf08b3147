reflexd_folder(training
  SOURCES datasets.cc gradient_check.cc job.cc job_record.cc job_run.cc jobs.cc
          recording_download.cc training_settings.cc
  PUBLIC reflexd::lifecycle reflexd::train)
