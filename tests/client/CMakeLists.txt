reflexd_test(client_test
  SOURCES load_test.cc
  DEPS reflexd::load reflexd::proto reflexd::test_support)
