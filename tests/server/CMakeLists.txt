reflexd_test(server_test
  SOURCES backlog_test.cc client_simulation_test.cc event_loop_test.cc
          experience_test.cc explore_test.cc
          fuzz_findings_test.cc give_way_test.cc hold_back_test.cc jobs_test.cc
          operator_simulation_test.cc pixels_test.cc request_test.cc rhythm_test.cc
          serving_rig.cc simulated_store.cc simulation_test.cc stepper_test.cc
          store_test.cc transport_test.cc
  DEPS counted_allocations reflexd::app reflexd::client reflexd::cpu
       reflexd::fuzz_targets reflexd::services reflexd::test_support
       PkgConfig::grpc)
reflexd_expose_headers(server_test)

reflexd_test(comparison_test SOURCES comparison_test.cc
  DEPS reflexd::rollouts reflexd::test_support)
reflexd_test(learning_test SOURCES learning_test.cc
  DEPS reflexd::learning reflexd::test_support)
