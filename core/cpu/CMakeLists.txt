reflexd_folder(cpu
  SOURCES convolution.cc convolution_gradients.cc cpu_backend.cc cpu_engine.cc
          kernels.cc packed_matrix.cc products.cc reductions.cc selections.cc
          steps.cc strided.cc unpacked_convolution.cc winograd_convolution.cc
  PUBLIC reflexd::plan
  PRIVATE PkgConfig::hwy)
# Highway includes this once for each instruction set.
set_source_files_properties(kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
