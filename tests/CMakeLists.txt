find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# reflexd_test(name SOURCES ... DEPS ...) adds a GoogleTest program. Each costs
# a link, so there are few.
function(reflexd_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS} GTest::gmock_main)
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
  gtest_discover_tests(${name} NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${name})
endfunction()

# Tests spend their time in the code that they test, so they compile unoptimized.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O0>")

add_subdirectory(support)
add_subdirectory(core)
add_subdirectory(cuda)
if(NOT REFLEXD_CORE_ONLY)
  add_subdirectory(client)
  add_subdirectory(fuzz)
  add_subdirectory(server)
  add_subdirectory(e2e)
  add_subdirectory(bench)
endif()
