reflexd_folder(store
  SOURCES data_directory.cc postgres.cc postgres_link.cc postgres_sessions.cc
          postgres_store.cc sql.cc sql_store.cc sqlite.cc sqlite_store.cc
  PUBLIC reflexd::observe
  PRIVATE OpenSSL::SSL PostgreSQL::PostgreSQL SQLite::SQLite3)
