# The tests replay what fuzzing found, so every build has the targets.
reflexd_folder(fuzz_targets
  SOURCES file_targets.cc frame_target.cc recording_targets.cc request_targets.cc
          shared_memory_rig.cc targets.cc
  PUBLIC reflexd::base reflexd::transport
  PRIVATE reflexd::arrays reflexd::cpu reflexd::formats reflexd::frames
          reflexd::learning reflexd::open_inference reflexd::openpi
          reflexd::replay reflexd::services PkgConfig::xxhash)

if(REFLEXD_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzzer.cc)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
else()
  # Only libFuzzer has its main, but every build compiles and lints it.
  add_library(fuzzer OBJECT fuzzer.cc)
endif()
target_link_libraries(fuzzer PRIVATE reflexd::fuzz_targets)
