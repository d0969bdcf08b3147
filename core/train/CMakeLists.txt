reflexd_folder(train
  SOURCES backprop.cc function_gradients.cc gradients.cc schedule.cc
  PUBLIC reflexd::plan)
