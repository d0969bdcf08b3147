reflexd_folder(base
  SOURCES cgroup.cc file.cc give_way.cc machine.cc parallel_for.cc sha256.cc text.cc
          thread_pool.cc
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::span
         absl::function_ref Threads::Threads
  PRIVATE Iconv::Iconv OpenSSL::Crypto)
