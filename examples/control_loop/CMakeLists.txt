# Also a project of its own, built against an installed Reflexd.
if(NOT TARGET reflexd::client)
  cmake_minimum_required(VERSION 3.16)
  project(control_loop LANGUAGES CXX)
  find_package(reflexd REQUIRED)
endif()

add_executable(control_loop control_loop.cc)
target_link_libraries(control_loop PRIVATE reflexd::client)
