#include "server/replay/replay_notices.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr size_t kMostVersionsNamed = 8;

}  // namespace

void ReplayNotices::AddWithoutVersion(const UploadedStep& step) {
  if (IsLearningVersion(step.version)) {
    ++of_learning_job_;
    return;
  }
  ++without_version_;
  if (missing_versions_.size() < kMostVersionsNamed)
    missing_versions_.insert(step.version);
}

void ReplayNotices::Add(const UploadedStep& step, const ReplayedStep& result,
                        bool is_own_version, bool differs) {
  if (result.is_skipped) {
    ++bounded_by_unknown_;
  } else if (!result.refusal.ok()) {
    if (refused_++ > 0) return;
    first_refused_ = step;
    first_refusal_ = result.refusal;
  } else if (result.lacks_state) {
    ++(is_own_version ? without_any_state_ : without_own_state_);
  } else if (result.lacks_statistics) {
    ++without_statistics_;
  } else if (result.lacks_last_action) {
    ++without_last_action_;
  } else if (is_own_version && differs) {
    ++((result.clamped | step.clamped) != 0 ? guarded_otherwise_
                                            : unexplained_);
  } else if (step.explored && differs) {
    ++explored_elsewhere_;
  }
}

void ReplayNotices::Write(const api::ReplayRecordingRequest& request,
                          api::ReplayRecordingResponse& response) const {
  const auto say = [&](int64_t steps, const char* verdict,
                       const std::string& why) {
    if (steps == 0) return;
    response.add_notices(absl::StrCat(
        steps, steps == 1 ? " step is " : " steps are ", verdict, ": ", why));
  };
  say(without_version_, "skipped",
      absl::StrFormat("the model no longer has version %s. Name a version to "
                      "replay on.",
                      absl::StrJoin(missing_versions_, " or ")));
  say(of_learning_job_, "skipped",
      "a learning job's weights ran there, and those are not kept. Name a "
      "version to replay on.");
  say(explored_elsewhere_, "different, and exploring",
      absl::StrFormat(
          "the robot's action was a sample, and version %d drew with the same "
          "key from its own noise, if it has any.",
          request.version()));
  say(bounded_by_unknown_, "skipped",
      "max-action-change bounded the action from one that is not in the "
      "recording. Select an earlier start.");
  say(without_own_state_, "approximate",
      absl::StrFormat(
          "the recording starts or has a gap in mid-episode, and a recorded "
          "state does not fit version %d, which began from its initial state "
          "instead. Select the episode from its start.",
          request.version()));
  say(without_any_state_, "approximate",
      "the recording starts or has a gap in mid-episode, and has no state "
      "there. Download it again, and keep its arrays whole.");
  say(without_statistics_, "approximate",
      "the normalization statistics of that time are gone, or the recording "
      "does not name them, so those in force were used.");
  say(without_last_action_, "approximate",
      "max-action-change was not applied, since the action before is not in "
      "the recording.");
  say(guarded_otherwise_, "different on the recorded version, and guarded",
      request.unguarded()
          ? "the robot got the clamped action, and this replay has no guards."
          : "the replay has the guards that are in force now, which may not "
            "be those of the recording.");
  say(unexplained_, "different on the recorded version",
      "the recording was edited or is from a server with other weights, a "
      "guard has changed an earlier step, or the version then ran on another "
      "device, processor or precision.");
  if (refused_ == 0) return;
  say(refused_, "refused",
      absl::StrFormat(
          "the first is step %d of session %s, where %s.", first_refused_.step,
          Quote(
              request.session_names(static_cast<int>(first_refused_.session))),
          first_refusal_.message()));
}

}  // namespace reflexd
