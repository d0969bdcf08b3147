reflexd_folder(train
  SOURCES backprop.cc backprop_cells.cc cell_loops.cc function_gradients.cc
          gradients.cc schedule.cc
  PUBLIC reflexd::plan)
