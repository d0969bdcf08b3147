add_executable(cartpole_demo canvas.cc demo.cc local_server.cc policy_stream.cc
               terminal.cc view.cc)
reflexd_expose_headers(cartpole_demo)
target_link_libraries(cartpole_demo PRIVATE reflexd::base reflexd::client reflexd::load)
target_compile_definitions(cartpole_demo
  PRIVATE CARTPOLE_POLICY="${CMAKE_CURRENT_SOURCE_DIR}/policy.json")
