#pragma once

#include <cstdint>
#include <vector>

#include "server/replay/version_replay.h"

namespace reflexd {

// What became of one step. Its outputs are in its VersionReplay.
struct ReplayedStep {
  absl::Status refusal;  // The one that a robot would have got.
  GuardSet clamped = 0;

  // What the replay had to do without.
  bool lacks_state = false;
  bool lacks_statistics = false;
  bool lacks_last_action = false;
  // The robot's action came from the last one, so there is nothing to compare.
  bool is_skipped = false;

  bool is_approximate() const {
    return lacks_state || lacks_statistics || lacks_last_action;
  }
};

// Takes one session's recorded steps through the versions that replay them, and
// carries what the session would: the state and the last action. It is used to
// its end before another uses those versions.
class SessionReplay {
 public:
  // `reset_every` is the model's setting.
  SessionReplay(const UploadedRecording& recording, uint64_t reset_every)
      : recording_(recording), reset_every_(reset_every) {}

  absl::StatusOr<ReplayedStep> Step(const UploadedStep& step,
                                    VersionReplay& replay);
  // For a step that no version can replay.
  void Skip() { last_ = nullptr; }

 private:
  absl::Status ChooseState(const UploadedStep& step, VersionReplay& replay,
                           bool follows, bool is_period_over);
  GuardVerdict GuardAction(const UploadedStep& step, VersionReplay& replay,
                           bool is_period_over, ReplayedStep& result);

  const UploadedRecording& recording_;
  const uint64_t reset_every_;

  const VersionReplay* last_ = nullptr;  // That of the step before.
  uint64_t steps_since_start_ = 0;       // 0 if that start was not seen.
  // Why the state may not be the one that the version would have had.
  bool lacks_state_ = false;
  bool lacked_statistics_ = false;
  std::vector<float> last_action_;  // Empty if it is unknown.
};

}  // namespace reflexd
