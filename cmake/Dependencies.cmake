# Libraries from the distribution or from conda-forge. `./dev` installs them.

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl CONFIG REQUIRED)
# Only Protobuf's own package knows that it needs Abseil, and Debian omits it.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
if(NOT REFLEXD_CORE_ONLY)
  find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
  pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++ grpc)
endif()
if(REFLEXD_CLIENT_ONLY)
  return()
endif()

find_package(Iconv REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(archive REQUIRED IMPORTED_TARGET libarchive)

# HDF5's C library alone. conda-forge's has no file for pkg-config or CMake.
find_path(HDF5_INCLUDE_DIR hdf5.h PATH_SUFFIXES hdf5/serial REQUIRED)
find_library(HDF5_LIBRARY NAMES hdf5_serial hdf5 REQUIRED)
add_library(hdf5_library INTERFACE IMPORTED)
target_include_directories(hdf5_library INTERFACE "${HDF5_INCLUDE_DIR}")
target_link_libraries(hdf5_library INTERFACE "${HDF5_LIBRARY}")

# ONNX's Protobuf messages alone. Its checker and shape inference are older than
# the files that people bring.
find_path(ONNX_INCLUDE_DIR onnx/onnx_pb.h REQUIRED)
find_library(ONNX_PROTO_LIBRARY onnx_proto REQUIRED)
add_library(onnx_schema INTERFACE IMPORTED)
target_include_directories(onnx_schema INTERFACE "${ONNX_INCLUDE_DIR}")
target_compile_definitions(onnx_schema INTERFACE ONNX_NAMESPACE=onnx ONNX_ML=1)
target_link_libraries(onnx_schema
  INTERFACE "${ONNX_PROTO_LIBRARY}" protobuf::libprotobuf)

if(NOT REFLEXD_CORE_ONLY)
  find_package(PostgreSQL REQUIRED)
  find_package(SQLite3 REQUIRED)
  find_package(spdlog CONFIG REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
  pkg_check_modules(jpeg REQUIRED IMPORTED_TARGET libjpeg)
  pkg_check_modules(png REQUIRED IMPORTED_TARGET libpng)
  pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
  pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
  pkg_check_modules(zstd REQUIRED IMPORTED_TARGET libzstd)

  # Only the module for --websocket-listen needs these, and only their headers.
  find_path(BEAST_INCLUDE_DIR boost/beast/websocket/stream.hpp)
  find_path(MSGPACK_INCLUDE_DIR msgpack.hpp)
  if(BEAST_INCLUDE_DIR AND MSGPACK_INCLUDE_DIR)
    set(REFLEXD_HAVE_WEBSOCKET ON)
  elseif(REFLEXD_BUILD_TESTS)
    message(FATAL_ERROR "The tests need the headers of Boost and msgpack-cxx")
  else()
    message(STATUS "WebSocket module: off, as Boost or msgpack-cxx is missing")
  endif()
endif()
