reflexd_folder(observe
  SOURCES audit.cc log.cc metrics_server.cc scrape.cc
  PUBLIC reflexd::base
  PRIVATE spdlog::spdlog PkgConfig::prometheus)
