# door.h, which is all that the program itself compiles of this folder.
add_library(reflexd_websocket INTERFACE)
add_library(reflexd::websocket ALIAS reflexd_websocket)
reflexd_expose_headers(reflexd_websocket)
target_link_libraries(reflexd_websocket
  INTERFACE reflexd::sessions reflexd::transport)
if(NOT REFLEXD_HAVE_WEBSOCKET)
  return()
endif()

add_library(reflexd_websocket_module MODULE
  byte_stream.cc door.cc origin.cc tls_context.cc websocket.cc websocket_call.cc
  $<TARGET_OBJECTS:reflexd_openpi>)
set_target_properties(reflexd_websocket_module PROPERTIES
  OUTPUT_NAME reflexd_websocket)
add_dependencies(reflexd_modules reflexd_websocket_module)

# It takes the other folders' headers, and finds their code in the program.
foreach(folder reflexd_websocket reflexd_openpi)
  target_include_directories(reflexd_websocket_module PRIVATE
    $<TARGET_PROPERTY:${folder},INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(reflexd_websocket_module PRIVATE
    $<TARGET_PROPERTY:${folder},INTERFACE_COMPILE_DEFINITIONS>)
endforeach()
target_include_directories(reflexd_websocket_module SYSTEM PRIVATE
  "${BEAST_INCLUDE_DIR}")
target_link_libraries(reflexd_websocket_module PRIVATE
  absl::flat_hash_map absl::statusor absl::str_format absl::strings
  protobuf::libprotobuf OpenSSL::SSL Threads::Threads)

# On its own, Beast is compiled again only when this one file changes. Boost
# 1.74's coroutines and concepts do not compile with current compilers.
set_source_files_properties(websocket.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -fvisibility=hidden
  COMPILE_DEFINITIONS "BOOST_ASIO_DISABLE_CO_AWAIT;BOOST_ASIO_DISABLE_CONCEPTS")
