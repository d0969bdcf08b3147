reflexd_folder(replay
  SOURCES difference_tally.cc recording_replay.cc replay_notices.cc
          session_replay.cc uploaded_arrays.cc uploaded_recording.cc
          version_replay.cc
  PUBLIC reflexd::lifecycle)
