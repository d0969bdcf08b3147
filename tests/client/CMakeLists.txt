# pip builds the Python client's extension. This is for the warnings and the lint.
find_package(Python3 3.10 COMPONENTS Interpreter Development.Module QUIET)
if(Python3_FOUND)
  add_library(python_extension OBJECT
              "${PROJECT_SOURCE_DIR}/client/python/extension/mailbox.cc")
  target_link_libraries(python_extension PRIVATE Python3::Module
                        reflexd::shared_memory)
  target_compile_definitions(python_extension PRIVATE Py_LIMITED_API=0x030A0000)
endif()

reflexd_test(client_test
  SOURCES arrays_test.cc chunk_schedule_test.cc csv_ports_test.cc load_test.cc
          onnx_bundle_test.cc reports_test.cc resend_policy_test.cc
          saved_test.cc
  DEPS reflexd::arrays reflexd::client reflexd::formats reflexd::load
       reflexd::onnx_file reflexd::proto reflexd::saved reflexd::test_support)
