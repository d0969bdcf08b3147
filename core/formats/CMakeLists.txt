reflexd_folder(formats
  SOURCES checkpoint.cc description_reader.cc description_writer.cc
          detect.cc digest.cc hdf5_tree.cc
          interface.cc isolated.cc json.cc json_value.cc native.cc replay.cc
          rltools.cc rltools_layers.cc tar_tree.cc trainers_noise.cc
  PUBLIC reflexd::onnx reflexd::plan
  PRIVATE reflexd::cpu nlohmann_json::nlohmann_json PkgConfig::archive
          hdf5_library)
