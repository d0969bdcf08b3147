reflexd_folder(test_support
  SOURCES corpus.cc graphs.cc samples.cc testing.cc
  PUBLIC reflexd::plan GTest::gmock nlohmann_json::nlohmann_json)
target_compile_definitions(reflexd_test_support
  PRIVATE REFLEXD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

reflexd_folder(playground
  SOURCES playground.cc
  PUBLIC reflexd::learn reflexd::test_support)

# It replaces operator new, so only the tests that count link it.
add_library(counted_allocations OBJECT allocations.cc)
reflexd_expose_headers(counted_allocations)
