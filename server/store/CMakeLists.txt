reflexd_folder(store
  SOURCES data_directory.cc disk_segments.cc log_block.cc memory_segments.cc
          postgres.cc postgres_link.cc postgres_segments.cc postgres_sessions.cc
          postgres_store.cc segment_file.cc sql.cc sql_store.cc sqlite.cc
          sqlite_store.cc
  PUBLIC reflexd::observe
  PRIVATE OpenSSL::SSL PkgConfig::xxhash PkgConfig::zstd PostgreSQL::PostgreSQL
          SQLite::SQLite3)
