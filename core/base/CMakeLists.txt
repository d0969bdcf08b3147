reflexd_folder(base
  SOURCES cgroup.cc file.cc machine.cc sha256.cc team.cc text.cc thread_pool.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::function_ref Threads::Threads
  PRIVATE OpenSSL::Crypto)
