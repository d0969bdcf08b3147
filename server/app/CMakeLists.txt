reflexd_folder(app
  SOURCES flags.cc front_door.cc replication.cc security.cc serve.cc upkeep.cc
  PUBLIC reflexd::lifecycle reflexd::transport
  PRIVATE reflexd::open_inference reflexd::services CLI11::CLI11 absl::time)
set_source_files_properties(flags.cc PROPERTIES
  COMPILE_DEFINITIONS REFLEXD_VERSION="${PROJECT_VERSION}")

add_executable(reflexd main.cc)
target_link_libraries(reflexd PRIVATE reflexd::app)
