reflexd_folder(experience
  SOURCES experience_log.cc logged_frames.cc recording.cc recording_download.cc
          run_reader.cc state_finder.cc step_block_decoder.cc
          step_block_encoder.cc step_stream.cc used_steps.cc
  PUBLIC reflexd::lifecycle
  PRIVATE absl::time)
