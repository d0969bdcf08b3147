reflexd_folder(models
  SOURCES evaluation.cc fleet_moments.cc gatherer.cc inputs.cc model.cc
          observation_sample.cc state_origin.cc version.cc
  PUBLIC reflexd::devices reflexd::formats reflexd::observe)
