reflexd_folder(graph
  SOURCES builder.cc graph.cc options.cc tensor.cc
  PUBLIC reflexd::base)
