reflexd_folder(cpu
  SOURCES cpu_backend.cc kernels.cc ops.cc packed_matrix.cc
  PUBLIC reflexd::plan
  PRIVATE PkgConfig::hwy)
# Highway includes this once for each instruction set.
set_source_files_properties(kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
