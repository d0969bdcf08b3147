reflexd_folder(frames
  SOURCES frame_decoder.cc jpeg_reader.cc png_reader.cc
  PUBLIC reflexd::base
  PRIVATE PkgConfig::jpeg PkgConfig::png)
