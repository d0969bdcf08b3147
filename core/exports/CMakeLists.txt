reflexd_folder(exports
  SOURCES cpp_header.cc cpp_kernels.cc cpp_step.cc cpp_text.cc example.cc
          export.cc hdf5_file.cc onnx_builder.cc onnx_model.cc onnx_ops.cc
          onnx_windows.cc rltools_checkpoint.cc rltools_modules.cc
  PUBLIC reflexd::formats reflexd::plan
  PRIVATE reflexd::cpu hdf5_library onnx_schema)
# A file is written once, and this builds in half the time.
target_compile_options(reflexd_exports PRIVATE -Og)
