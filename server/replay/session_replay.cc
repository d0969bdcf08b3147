#include "server/replay/session_replay.h"

#include "core/base/status.h"

namespace reflexd {
namespace {

bool IsOwnVersion(const UploadedStep& step, const VersionReplay& replay) {
  return step.version == replay.version().number();
}

}  // namespace

absl::StatusOr<ReplayedStep> SessionReplay::Step(const UploadedStep& step,
                                                 VersionReplay& replay) {
  const bool follows = last_ != nullptr && !step.gap;
  if (!follows) {
    steps_since_start_ = 0;
    last_action_.clear();
  }
  const bool is_period_over = reset_every_ != 0 && steps_since_start_ != 0 &&
                              steps_since_start_ % reset_every_ == 0;
  RETURN_IF_ERROR(ChooseState(step, replay, follows, is_period_over));
  last_ = &replay;
  if (step.started) steps_since_start_ = 0;
  if (step.started || steps_since_start_ != 0) ++steps_since_start_;
  if (step.ends_episode) steps_since_start_ = 0;

  if (IsOwnVersion(step, replay)) {
    ASSIGN_OR_RETURN(const bool found, replay.UseRevision(step.revision));
    lacked_statistics_ |= !found;
  } else {
    replay.UseRevisionInForce();
  }
  ReplayedStep result{.lacks_state = lacks_state_,
                      .lacks_statistics = lacked_statistics_};
  ASSIGN_OR_RETURN(GuardVerdict verdict, replay.Run(step));
  result.clamped = verdict.broken;
  if (verdict.refusal.ok() && replay.guards() != nullptr &&
      replay.guards()->bounds_action()) {
    verdict = GuardAction(step, replay, is_period_over, result);
    result.clamped |= verdict.broken;
  }
  result.refusal = verdict.refusal;
  if (result.refusal.ok()) replay.KeepState();
  return result;
}

absl::Status SessionReplay::ChooseState(const UploadedStep& step,
                                        VersionReplay& replay, bool follows,
                                        bool is_period_over) {
  // A recording without state does not show where `reset_every` would strike.
  if (step.started || !replay.version().recurrent() ||
      (is_period_over && !recording_.recurrent())) {
    replay.ResetState();
    lacks_state_ = lacked_statistics_ = false;
    return absl::OkStatus();
  }
  const bool is_own = IsOwnVersion(step, replay);
  if (is_own && step.state_index >= 0) {
    lacks_state_ = lacked_statistics_ = false;
    return replay.LoadState(step);
  }
  if (!follows || last_ != &replay || (is_own && step.resets))
    lacks_state_ = true;
  // Across a gap, the state from before it is the best guess.
  if (last_ != &replay) replay.ResetState();
  return absl::OkStatus();
}

GuardVerdict SessionReplay::GuardAction(const UploadedStep& step,
                                        VersionReplay& replay,
                                        bool is_period_over,
                                        ReplayedStep& result) {
  const Guards& guards = *replay.guards();
  const absl::Span<float> action = replay.action();
  if (!guards.bounds_change()) {
    return guards.ClampAction(
        step.started ? replay.Pose() : std::vector<float>(), action.data());
  }

  if (last_action_.size() != action.size()) last_action_.clear();
  const std::vector<float> recorded = IsOwnVersion(step, replay)
                                          ? replay.RecordedAction(step)
                                          : std::vector<float>();
  const auto reproduces = [&](const std::vector<float>& before) {
    std::vector<float> trial(action.begin(), action.end());
    guards.ClampAction(before, trial.data());
    return trial == recorded;
  };
  // A robot's reset bounds the action from its pose, but `reset_every` and a
  // move to another version bound it from the last action. A recording marks
  // them all as `started`, so on its own version the action tells which it was.
  std::vector<float> before = last_action_;
  bool is_known = !before.empty();
  if (step.started) {
    const std::vector<float> pose = replay.Pose();
    bool goes_on = is_period_over;
    if (!recorded.empty() && reproduces(pose)) {
      goes_on = false;
    } else if (!recorded.empty()) {
      goes_on |= is_known ? reproduces(before) : step.step != 0;
    }
    if (!goes_on) before = pose;
    is_known |= !goes_on;
  }
  if (!is_known) {
    result.lacks_last_action = recorded.empty();
    result.is_skipped =
        !recorded.empty() && (step.clamped & SetOf(kMaxActionChange)) != 0;
  }
  GuardVerdict verdict = guards.ClampAction(before, action.data());
  if (!recorded.empty() && (result.is_skipped || result.is_approximate())) {
    last_action_ = recorded;
  } else if (verdict.refusal.ok()) {
    last_action_.assign(action.begin(), action.end());
  }
  return verdict;
}

}  // namespace reflexd
