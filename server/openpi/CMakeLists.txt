# Its code goes into the WebSocket module and the tests, but not the program.
reflexd_folder(openpi
  SOURCES arrays.cc conversation.cc observation.cc replies.cc
  PUBLIC reflexd::sessions)
target_include_directories(reflexd_openpi SYSTEM PRIVATE "${MSGPACK_INCLUDE_DIR}")
target_compile_definitions(reflexd_openpi PRIVATE MSGPACK_NO_BOOST)
# Under ASan, GCC 12 does not see that msgpack's own operator new calls malloc.
target_compile_options(reflexd_openpi PRIVATE
  $<$<CXX_COMPILER_ID:GNU>:-Wno-mismatched-new-delete>)
