reflexd_test(client_test
  SOURCES arrays_test.cc load_test.cc saved_test.cc
  DEPS reflexd::arrays reflexd::load reflexd::proto reflexd::saved
       reflexd::test_support)
