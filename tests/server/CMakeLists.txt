reflexd_test(server_test
  SOURCES backlog_test.cc client_simulation_test.cc fuzz_findings_test.cc
          jobs_test.cc operator_simulation_test.cc request_test.cc
          rhythm_test.cc serving_rig.cc simulated_store.cc simulation_test.cc
          stepper_test.cc store_test.cc transport_test.cc
  DEPS counted_allocations reflexd::app reflexd::client reflexd::cpu
       reflexd::fuzz_targets reflexd::services reflexd::test_support)
reflexd_expose_headers(server_test)
