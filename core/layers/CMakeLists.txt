reflexd_folder(layers
  SOURCES activation.cc arithmetic.cc attention.cc bound.cc combination.cc
          common.cc convolution.cc dropout.cc embedding.cc gru.cc history.cc
          loop.cc lstm.cc noise.cc norms.cc pool.cc reduce.cc registry.cc
          sample.cc sample_and_squash.cc scale.cc shapes.cc standardize.cc
          standardizers.cc statistics.cc windows.cc
  PUBLIC reflexd::ops)
