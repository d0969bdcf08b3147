reflexd_folder(graph
  SOURCES builder.cc draft.cc element_type.cc graph.cc loops.cc metadata.cc
          options.cc sources.cc tensor.cc
  PUBLIC reflexd::base)
