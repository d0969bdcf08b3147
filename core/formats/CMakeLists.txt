reflexd_folder(formats
  SOURCES checkpoint.cc description.cc detect.cc digest.cc hdf5_tree.cc
          isolated.cc json.cc json_value.cc native.cc replay.cc rltools.cc
          rltools_layers.cc tar_tree.cc
          onnx/archive.cc onnx/call.cc onnx/convert.cc onnx/emit.cc onnx/fold.cc
          onnx/fuse.cc onnx/fuse_attention.cc onnx/fuse_cells.cc
          onnx/fuse_standardize.cc onnx/fuse_weights.cc onnx/import.cc onnx/intervals.cc onnx/layout.cc
          onnx/ops_elementwise.cc onnx/ops_fused.cc onnx/ops_image.cc
          onnx/ops_index.cc onnx/ops_loop.cc onnx/ops_product.cc
          onnx/ops_quantized.cc onnx/ops_recurrent.cc onnx/ops_reduction.cc
          onnx/ops_shape.cc onnx/options.cc onnx/outputs.cc onnx/parse.cc
          onnx/ports.cc onnx/program.cc onnx/rewriter.cc onnx/rows.cc
          onnx/states.cc onnx/term.cc onnx/trace.cc onnx/whole_numbers.cc
          onnx/workbench.cc onnx/buffers.cc onnx/cells.cc onnx/lost_memory.cc onnx/port_names.cc
  PUBLIC reflexd::layers
  PRIVATE reflexd::cpu nlohmann_json::nlohmann_json PkgConfig::archive
          PkgConfig::hdf5 onnx_schema)
