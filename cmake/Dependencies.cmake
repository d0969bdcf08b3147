# Libraries from the distribution. `./dev` installs them.

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(hdf5 REQUIRED IMPORTED_TARGET hdf5-serial)
pkg_check_modules(archive REQUIRED IMPORTED_TARGET libarchive)

if(NOT REFLEXD_CORE_ONLY)
  find_package(Protobuf REQUIRED)
  find_package(SQLite3 REQUIRED)
  find_package(spdlog CONFIG REQUIRED)
  find_package(CLI11 CONFIG REQUIRED)
  find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
  pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
  pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET
                    prometheus-cpp-core prometheus-cpp-pull)
  pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
endif()
