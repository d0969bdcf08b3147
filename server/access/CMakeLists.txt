reflexd_folder(access
  SOURCES certificates.cc pem.cc roles.cc tokens.cc
  PUBLIC reflexd::observe
  PRIVATE OpenSSL::SSL)
