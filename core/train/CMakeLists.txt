reflexd_folder(train
  SOURCES backprop.cc backprop_cells.cc backprop_setup.cc cell_loops.cc
          dataset.cc epochs.cc function_gradients.cc gradients.cc loss.cc
          optimizer.cc probe.cc schedule.cc trainer.cc
  PUBLIC reflexd::plan)
