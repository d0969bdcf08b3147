reflexd_folder(models
  SOURCES evaluation.cc gatherer.cc inputs.cc model.cc state_origin.cc
          version.cc
  PUBLIC reflexd::devices reflexd::formats reflexd::observe)
