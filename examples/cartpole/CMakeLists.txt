add_executable(cartpole_demo canvas.cc demo.cc expert.cc lesson.cc local_server.cc
               practice.cc shell.cc terminal.cc view.cc)
reflexd_expose_headers(cartpole_demo)
target_link_libraries(cartpole_demo
  PRIVATE reflexd::client reflexd::formats reflexd::load)
target_compile_definitions(cartpole_demo
  PRIVATE REFLEXD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(cartpole_demo reflexd)
