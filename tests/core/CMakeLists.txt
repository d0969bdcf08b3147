add_subdirectory(backends)

reflexd_folder(rltools_file
  SOURCES formats/rltools_file.cc
  PUBLIC reflexd::formats reflexd::test_support hdf5_library
  PRIVATE PkgConfig::archive)

# libonnx has the parser of ONNX's text syntax.
find_library(ONNX_LIBRARY onnx REQUIRED)
reflexd_folder(onnx_file
  SOURCES formats/onnx_file.cc
  PUBLIC reflexd::test_support
  PRIVATE PkgConfig::archive "${ONNX_LIBRARY}" onnx_schema)

reflexd_test(core_test
  SOURCES base/base_test.cc base/cgroup_test.cc
          learn/replay_buffer_test.cc learn/sac_test.cc
          train/partial_passes_test.cc
          cpu/cpu_backend_test.cc cpu/large_ops_test.cc
          formats/isolated_test.cc
          formats/own_formats_test.cc formats/rltools_images_test.cc
          formats/rltools_test.cc formats/trainers_noise_test.cc
          graph/builder_test.cc layers/layers_test.cc
          layers/torch_test.cc main.cc plan/plan_test.cc
          learn/ppo_test.cc
          train/backprop_test.cc train/trainer_test.cc
          formats/onnx_cases_test.cc formats/onnx_test.cc
          formats/loops_test.cc formats/tied_weights_test.cc
          formats/onnx_sampling_test.cc graph/draft_test.cc layers/noise_test.cc
  DEPS reflexd::backend_suite reflexd::cpu reflexd::onnx_file
       reflexd::exports reflexd::playground reflexd::rltools_file)
