reflexd_folder(ops
  SOURCES emitter.cc keyed_noise.cc primitives.cc program.cc reference.cc
          reference_windows.cc term_math.cc term_shapes.cc
  PUBLIC reflexd::graph)
