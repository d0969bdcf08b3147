reflexd_folder(app
  SOURCES flags.cc front_door.cc replication.cc security.cc serve.cc upkeep.cc
          websocket_module.cc
  PUBLIC reflexd::lifecycle reflexd::transport reflexd::websocket
  PRIVATE reflexd::learning reflexd::open_inference reflexd::services
          reflexd::proto_text           CLI11::CLI11 absl::time ${CMAKE_DL_LIBS})
set_source_files_properties(flags.cc PROPERTIES
  COMPILE_DEFINITIONS REFLEXD_VERSION="${PROJECT_VERSION}")

add_executable(reflexd main.cc)
target_link_libraries(reflexd PRIVATE reflexd::app)
# The WebSocket module calls into the program, so that both share one copy of
# the server's code and of its variables.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.list")
target_link_options(reflexd PRIVATE "LINKER:--dynamic-list=${exports}")
set_target_properties(reflexd PROPERTIES LINK_DEPENDS "${exports}")
