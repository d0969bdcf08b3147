#include "server/replay/recording_replay.h"

#include <cmath>
#include <set>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/replay/difference_tally.h"
#include "server/replay/replay_notices.h"

namespace reflexd {
namespace {

// A session's tally and its summary. The response has its name up to three
// times.
int64_t BytesForSession(const std::string& name) {
  return 1024 + 8 * std::ssize(name);
}

// Equal shapes would hide that one joint's values had gone to another.
absl::Status CheckSameElements(const Version& recorded, const Version& other) {
  const auto check = [&](auto ports_of, auto names_of) {
    const std::vector<Port>& ours = std::invoke(ports_of, recorded.graph());
    const std::vector<Port>& theirs = std::invoke(ports_of, other.graph());
    for (size_t i = 0; i < ours.size(); ++i) {
      const auto port = std::ranges::find(theirs, ours[i].name, &Port::name);
      if (port == theirs.end()) continue;
      const ElementNames& names = (recorded.interface().*names_of)[i];
      const ElementNames& others =
          (other.interface().*names_of)[port - theirs.begin()];
      if (names.empty() || others.empty() || names == others) continue;
      return absl::FailedPreconditionError(absl::StrFormat(
          "port %s has other elements, or another order of them, in version %d "
          "than in version %d, which the recording is from; replay on a "
          "version with the recording's ports",
          Quote(port->name), other.number(), recorded.number()));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(check(&Graph::inputs, &Interface::inputs));
  return check(&Graph::outputs, &Interface::outputs);
}

}  // namespace

absl::Status RecordingReplay::Add(const api::ReplayRecordingRequest& message) {
  if (!std::exchange(started_, true)) RETURN_IF_ERROR(Start(message));
  for (const std::string& name : message.session_names()) {
    RETURN_IF_ERROR(TakeReplayMemory(share_, BytesForSession(name)));
    request_.add_session_names(name);
  }
  for (const api::Tensor& piece : message.arrays())
    RETURN_IF_ERROR(arrays_.Add(piece));
  return absl::OkStatus();
}

absl::Status RecordingReplay::Start(
    const api::ReplayRecordingRequest& message) {
  if (!std::isfinite(message.tolerance()) || message.tolerance() < 0) {
    return Invalid("the tolerance is %g; give 0 or a number above it",
                   message.tolerance());
  }
  api::ReplayRecordingRequest settings = message;
  settings.clear_arrays();
  settings.clear_session_names();
  // A copy does not keep the memory of what was cleared.
  request_.CopyFrom(settings);
  return FindModel().status();
}

absl::StatusOr<std::shared_ptr<const ModelSnapshot>>
RecordingReplay::FindModel() const {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(request_.model()));
  std::shared_ptr<const ModelSnapshot> model = stepper->model().snapshot();
  const uint64_t version = request_.version();
  if (version == 0 || model->versions.contains(version)) return model;
  return NoSuchVersion(model->name, version, model->active->number());
}

absl::StatusOr<RecordingReplay::Versions> RecordingReplay::FitVersions(
    const ModelSnapshot& model, const UploadedRecording& recording) const {
  std::set<uint64_t> recorded;  // Only those that the model has.
  uint64_t latest = 0;
  for (const std::vector<int64_t>& rows : recording.sessions()) {
    for (const int64_t row : rows) {
      GiveWay();
      latest = recording.StepAt(row).version;
      if (model.versions.contains(latest)) recorded.insert(latest);
    }
  }
  if (latest == 0) return Invalid("the recording has no steps");

  const uint64_t asked = request_.version();
  if (asked == 0 && recorded.empty() && IsLearningVersion(latest)) {
    return absl::NotFoundError(
        "the recording is from a learning job's weights, which are not kept; "
        "name a version to replay on");
  }
  if (asked == 0 && recorded.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "the recording is from version %d, which model '%s' does not have; "
        "name a version to replay on",
        latest, model.name));
  }
  Versions versions;
  for (const uint64_t number : asked == 0 ? recorded : std::set{asked}) {
    ASSIGN_OR_RETURN(versions[number],
                     VersionReplay::Fit(model, model.versions.at(number),
                                        store_, recording, request_));
  }
  if (asked == 0) return versions;
  for (const uint64_t number : recorded) {
    RETURN_IF_ERROR(CheckSameElements(*model.versions.at(number),
                                      *model.versions.at(asked)));
  }
  return versions;
}

absl::Status RecordingReplay::Finish(api::ReplayRecordingResponse& response,
                                     const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(const auto model, FindModel());
  ASSIGN_OR_RETURN(const UploadedRecording recording,
                   UploadedRecording::Of(arrays_, request_.session_names_size(),
                                         *model, share_));
  ASSIGN_OR_RETURN(const Versions versions, FitVersions(*model, recording));
  std::vector<const VersionReplay*> fitted;
  for (const auto& [number, replay] : versions) {
    response.add_versions(number);
    fitted.push_back(replay.get());
  }
  DifferenceTally tally(request_, recording, share_, response);
  RETURN_IF_ERROR(tally.Start(fitted));
  ReplayNotices notices;

  const auto replay_step = [&](SessionReplay& session,
                               const UploadedStep& step) -> absl::Status {
    const auto found = versions.find(
        request_.version() == 0 ? step.version : request_.version());
    if (found == versions.end()) {
      session.Skip();
      tally.AddSkipped(step);
      notices.AddWithoutVersion(step);
      return absl::OkStatus();
    }
    VersionReplay& replay = *found->second;
    ASSIGN_OR_RETURN(const ReplayedStep result, session.Step(step, replay));
    ASSIGN_OR_RETURN(const bool differs, tally.Add(step, result, replay));
    notices.Add(step, result, found->first == step.version, differs);
    return absl::OkStatus();
  };
  for (const std::vector<int64_t>& rows : recording.sessions()) {
    SessionReplay session(recording, model->reset_every);
    for (const int64_t row : rows) {
      GiveWay();
      if (cancelled()) return absl::CancelledError("the client has gone");
      const UploadedStep step = recording.StepAt(row);
      const absl::Status status = replay_step(session, step);
      if (status.ok()) continue;
      const std::string& name =
          request_.session_names(static_cast<int>(step.session));
      return Within(
          absl::StrFormat("step %d of session %s", step.step, Quote(name)),
          status);
    }
  }
  tally.Finish();
  notices.Write(request_, response);
  return absl::OkStatus();
}

}  // namespace reflexd
