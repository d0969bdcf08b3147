reflexd_folder(cpu
  SOURCES cpu_backend.cc kernels.cc ops.cc packed_matrix.cc
  PUBLIC reflexd::plan
  PRIVATE PkgConfig::hwy)
