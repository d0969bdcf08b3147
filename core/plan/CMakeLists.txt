reflexd_folder(plan
  SOURCES arena.cc lane_pool.cc plan.cc reference.cc sequence.cc slab.cc
  PUBLIC reflexd::layers)
