reflexd_folder(layers
  SOURCES activation.cc bound.cc combination.cc common.cc gru.cc lstm.cc
          registry.cc sample_and_squash.cc standardize.cc statistics.cc
  PUBLIC reflexd::graph)
