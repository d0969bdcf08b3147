reflexd_folder(learn
  SOURCES head.cc mlp.cc network.cc numbers.cc running_normalizer.cc
          settings.cc
  PUBLIC reflexd::train)
