reflexd_folder(access
  SOURCES certificates.cc roles.cc tokens.cc
  PUBLIC reflexd::observe
  PRIVATE OpenSSL::SSL)
