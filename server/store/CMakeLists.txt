reflexd_folder(store
  SOURCES sqlite.cc sqlite_store.cc
  PUBLIC reflexd::base
  PRIVATE SQLite::SQLite3)
