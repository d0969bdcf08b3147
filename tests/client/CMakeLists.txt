reflexd_test(client_test
  SOURCES arrays_test.cc csv_ports_test.cc load_test.cc onnx_bundle_test.cc
          resend_policy_test.cc
          saved_test.cc
  DEPS reflexd::arrays reflexd::client reflexd::formats reflexd::load
       reflexd::onnx_file reflexd::proto reflexd::saved reflexd::test_support)
