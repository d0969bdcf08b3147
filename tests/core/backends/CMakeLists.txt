# An object library, because nothing refers to the tests that it registers.
add_library(reflexd_backend_suite OBJECT
  backend_suite.cc bytes_suite.cc gradient_suite.cc layer_cases.cc loop_suite.cc
  ppo_suite.cc noise_suite.cc sac_suite.cc tied_suite.cc trial.cc)
add_library(reflexd::backend_suite ALIAS reflexd_backend_suite)
reflexd_expose_headers(reflexd_backend_suite)
target_link_libraries(reflexd_backend_suite 
  PUBLIC reflexd::cpu reflexd::devices reflexd::formats reflexd::test_support
         reflexd::learn)
