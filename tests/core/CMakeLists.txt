add_subdirectory(backends)

reflexd_test(core_test
  SOURCES cpu/cpu_backend_test.cc
  DEPS reflexd::backend_suite reflexd::cpu)
