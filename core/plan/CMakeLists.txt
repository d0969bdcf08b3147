reflexd_folder(plan
  SOURCES arena.cc fusion.cc host_engine.cc input_rows.cc input_values.cc
          lane_pool.cc lower.cc plan.cc reference.cc repeat.cc sequence.cc
          slab.cc
  PUBLIC reflexd::layers absl::function_ref)
