reflexd_folder(arrays
  SOURCES array.cc arrays.cc csv.cc csv_ports.cc csv_records.cc moments.cc
          npy.cc npz.cc npz_writer.cc
  PUBLIC reflexd::base
  PRIVATE PkgConfig::archive)
