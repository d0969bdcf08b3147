reflexd_folder(onnx
  SOURCES convert.cc import.cc options.cc
          read/archive.cc read/parse.cc
          terms/fold.cc terms/program.cc terms/rewriter.cc terms/term.cc
          trace/node_reader.cc trace/ops_elementwise.cc trace/ops_fused.cc
          trace/ops_image.cc trace/ops_index.cc trace/ops_loop.cc
          trace/ops_product.cc trace/ops_quantized.cc trace/ops_random.cc
          trace/ops_recurrent.cc trace/ops_reduction.cc trace/ops_shape.cc
          trace/repeat.cc trace/trace.cc
          cache/cache_ports.cc cache/growing_cache.cc cache/padded_operators.cc
          cache/padding.cc cache/survey.cc
          decide/annotations.cc decide/batch_axis.cc
          decide/buffers.cc decide/cells.cc decide/lost_memory.cc
          decide/noise_roles.cc decide/outputs.cc decide/port_names.cc
          decide/ports.cc decide/rows.cc decide/sampling.cc decide/states.cc
          fuse/fuse.cc fuse/fuse_attention.cc fuse/fuse_cells.cc
          fuse/fuse_loops.cc fuse/fuse_standardize.cc fuse/fuse_weights.cc
          check/doubles.cc check/intervals.cc check/whole_numbers.cc
          emit/emit.cc emit/layer_builder.cc emit/layout.cc emit/metadata.cc
  PUBLIC reflexd::layers
  PRIVATE PkgConfig::archive onnx_schema)
# A file is imported once, and this builds in two thirds of the time.
target_compile_options(reflexd_onnx PRIVATE $<$<CONFIG:Release>:-O1>)
