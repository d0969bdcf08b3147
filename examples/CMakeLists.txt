add_subdirectory(cartpole)
add_subdirectory(control_loop)

add_executable(gradient_example gradient.cc)
target_link_libraries(gradient_example PRIVATE reflexd::cpu reflexd::formats reflexd::train)
if(REFLEXD_BUILD_TESTS)
  add_test(NAME Example.Gradient COMMAND gradient_example)
endif()
