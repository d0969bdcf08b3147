#include "server/lifecycle/saved_sessions.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/models/state_origin.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

// Of a session besides its floats, at most.
constexpr int64_t kSessionBytes = 640;
constexpr size_t kMaxOwnerBytes = 128;

void Write(const SessionImage& image, api::SavedSession& message) {
  message.set_owner(image.owner);
  message.set_session(image.id);
  message.set_version(image.version->number());
  message.set_weights_digest(image.version->digest());
  message.set_uploaded_statistics(image.version->uploaded_statistics_id());
  message.set_statistics(image.last.statistics);
  message.set_step(image.last.number);
  message.set_episode_steps(image.last.episode_steps);
  message.set_mark(image.last.mark);
  message.set_needs_mark(image.last.needs_mark);
  message.set_reported_step(image.reported.step);
  message.set_report(image.reported.fingerprint);
  message.mutable_state()->Assign(image.state.begin(), image.state.end());
  WriteDuration(image.idle, *message.mutable_idle());
  if (image.last.outputs.empty()) return;
  api::SavedReply& reply = *message.mutable_reply();
  reply.set_fingerprint(&image.last.request, sizeof(Fingerprint));
  reply.mutable_outputs()->Assign(image.last.outputs.begin(),
                                  image.last.outputs.end());
  reply.set_started(image.last.started);
  reply.set_revision(image.last.revision);
  reply.set_clamped(image.last.clamped);
}

absl::StatusOr<VersionPtr> VersionFor(const ModelSnapshot& snapshot,
                                      const api::SavedSession& message) {
  const std::string& digest = message.weights_digest();
  if (digest.empty()) return snapshot.Find(message.version());
  const VersionPtr* version =
      FindVersion(snapshot,
                  {digest, message.version(), message.uploaded_statistics(),
                   message.statistics()},
                  message.version());
  if (version != nullptr && (*version)->digest() == digest) return *version;
  return absl::FailedPreconditionError(absl::StrFormat(
      "no version of model '%s' has its weights and statistics; upload that "
      "checkpoint first",
      snapshot.name));
}

absl::Status CheckValues(const char* what, absl::Span<const float> values,
                         int64_t size) {
  if (std::ssize(values) == size && !FindNonFinite(values))
    return absl::OkStatus();
  return Invalid("its %s must be %d finite values, but %d came", what, size,
                 values.size());
}

absl::StatusOr<SessionImage> Read(const ModelSnapshot& snapshot,
                                  const api::SavedSession& message) {
  RETURN_IF_ERROR(CheckSessionId(message.session()));
  if (message.step() == std::numeric_limits<uint64_t>::max()) {
    return Invalid("its step leaves no next number");
  }
  if (message.owner().size() > kMaxOwnerBytes)
    return Invalid("its owner may have %d bytes", kMaxOwnerBytes);
  SessionImage image{.owner = message.owner(),
                     .id = message.session(),
                     .state = {message.state().begin(), message.state().end()},
                     .last = {.number = message.step(),
                              .episode_steps = message.episode_steps(),
                              .statistics = message.statistics(),
                              .mark = message.mark(),
                              .needs_mark = message.needs_mark()},
                     .reported = {message.reported_step(), message.report()}};
  if (image.last.episode_steps == 0)
    image.last.episode_steps = message.step() + 1;
  ASSIGN_OR_RETURN(image.version, VersionFor(snapshot, message));
  if (message.statistics() == 0 || message.weights_digest().empty())
    image.last.statistics = image.version->revision()->statistics_id;
  const Plan& plan = image.version->plan();
  RETURN_IF_ERROR(CheckValues("state", image.state, plan.state_size()));
  image.idle = std::chrono::seconds(
      std::clamp<int64_t>(message.idle().seconds(), 0, 1'000'000'000));
  if (!message.has_reply()) return image;

  const api::SavedReply& reply = message.reply();
  RETURN_IF_ERROR(CheckValues("reply", reply.outputs(), plan.output_size()));
  if (reply.fingerprint().size() != sizeof(Fingerprint)) {
    return Invalid("its reply's fingerprint is damaged");
  }
  std::memcpy(static_cast<void*>(&image.last.request),
              reply.fingerprint().data(), sizeof(Fingerprint));
  image.last.outputs.assign(reply.outputs().begin(), reply.outputs().end());
  image.last.started = reply.started();
  image.last.revision = reply.revision();
  image.last.clamped = static_cast<GuardSet>(reply.clamped());
  return image;
}

int64_t FloatsOfSession(const Version& version) {
  return version.plan().state_size() + version.plan().output_size();
}

size_t SessionsPerMessage(const ModelSnapshot& snapshot) {
  int64_t floats = 0;
  for (const auto& [number, version] : snapshot.versions)
    floats = std::max(floats, FloatsOfSession(*version));
  if (const VersionPtr& learning = snapshot.learning)
    floats = std::max(floats, FloatsOfSession(*learning));
  return std::max<int64_t>(kChunkBytes / (kSessionBytes + 4 * floats), 1);
}

SessionChunk ChunkOf(const std::string& model, const SessionPage& page) {
  SessionChunk chunk{model};
  api::ExportSessionsResponse message;
  for (const SessionImage& image : page.sessions) {
    message.Clear();
    Write(image, *message.add_sessions());
    chunk.sessions.push_back({StoredSessionKey(image.owner, image.id),
                              image.idle, message.SerializeAsString(),
                              image.sends_marks});
  }
  return chunk;
}

}  // namespace

absl::StatusOr<bool> SessionExport::Next(
    const api::ExportSessionsRequest& request,
    api::ExportSessionsResponse& message) {
  if (stepper_ == nullptr) {
    ASSIGN_OR_RETURN(stepper_, dispatcher_.Find(request.model()));
  }
  if (!position_) return false;
  ASSIGN_OR_RETURN(
      const SessionPage page,
      stepper_->sessions().List(
          *position_, SessionsPerMessage(*stepper_->model().snapshot()),
          /*with_state=*/true));
  position_ = page.next;
  for (const SessionImage& image : page.sessions)
    Write(image, *message.add_sessions());
  return !page.sessions.empty();
}

absl::Status SessionImport::Add(const api::ImportSessionsRequest& message) {
  if (stepper_ == nullptr) {
    ASSIGN_OR_RETURN(stepper_, dispatcher_.Find(message.model()));
  } else if (const std::string& name = stepper_->model().name();
             !message.model().empty() && message.model() != name) {
    return Invalid(
        "one stream imports into one model, but this names '%s' and then %s",
        name, Quote(message.model()));
  }
  RETURN_IF_ERROR(share_.Grow(static_cast<int64_t>(message.ByteSizeLong()) +
                              kSessionBytes * message.sessions_size()));
  const std::shared_ptr<const ModelSnapshot> snapshot =
      stepper_->model().snapshot();
  for (const api::SavedSession& session : message.sessions()) {
    absl::StatusOr<SessionImage> image = Read(*snapshot, session);
    if (!image.ok())
      return Within("session " + Quote(session.session()), image.status());
    images_.push_back(*std::move(image));
  }
  return absl::OkStatus();
}

absl::Status SessionImport::Finish(api::ImportSessionsResponse& response,
                                   const std::function<bool()>& cancelled) {
  if (stepper_ == nullptr)
    return Invalid("the import has no message; send 'model'");
  if (cancelled()) return absl::CancelledError("the import was cancelled");
  ASSIGN_OR_RETURN(
      const int64_t imported,
      stepper_->sessions().Restore(images_, /*beyond_limit=*/false));
  response.set_imported(imported);
  response.set_skipped(images_.size() - imported);
  LogChange("model_changed", "model", stepper_->model().name(),
            absl::StrFormat("imported: %d skipped: %d", imported,
                            response.skipped()));
  return absl::OkStatus();
}

void WriteDuration(Duration duration, google::protobuf::Duration& message) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(duration);
  message.set_seconds(seconds.count());
  message.set_nanos(static_cast<int32_t>((duration - seconds).count()));
}

std::string StoredSessionKey(absl::string_view owner, absl::string_view id) {
  return absl::StrCat(owner.size(), ":", owner, id);
}

void MarkAsCopies(api::ExportSessionsResponse& saved) {
  for (api::SavedSession& session : *saved.mutable_sessions())
    session.set_needs_mark(true);
}

absl::StatusOr<int64_t> OpenSavedSessions(
    const api::ExportSessionsResponse& saved, Stepper& stepper) {
  const std::shared_ptr<const ModelSnapshot> snapshot =
      stepper.model().snapshot();
  std::vector<SessionImage> images;
  for (const api::SavedSession& session : saved.sessions()) {
    absl::StatusOr<SessionImage> image = Read(*snapshot, session);
    if (image.ok()) {
      images.push_back(*std::move(image));
    } else {
      Log(LogLevel::kWarning, "session_lost",
          {{"model", snapshot->name},
           {"session", session.session()},
           {"error", image.status().message()}});
    }
  }
  return stepper.sessions().Restore(images, /*beyond_limit=*/true);
}

absl::StatusOr<int64_t> SuspendSessions(Dispatcher& dispatcher, Store& store,
                                        DirectoryStamp stamp) {
  std::optional<std::vector<std::shared_ptr<Stepper>>> steppers;
  size_t position = 0;
  int64_t saved = 0;
  const auto next = [&]() -> std::optional<SessionChunk> {
    if (!steppers) {
      // A moved robot may reach its new replica before its session is saved.
      // So steps are refused only now that the store has taken the lock which
      // that replica waits for.
      dispatcher.Stop();
      steppers = dispatcher.List();
    }
    while (!steppers->empty()) {
      const std::shared_ptr<Stepper> stepper = steppers->back();
      const auto page = stepper->sessions().List(
          position, SessionsPerMessage(*stepper->model().snapshot()),
          /*with_state=*/true);
      position = page.ok() ? page->next.value_or(0) : 0;
      if (position == 0) steppers->pop_back();
      if (!page.ok()) {
        // One model's failed GPU need not cost the others their sessions.
        Log(LogLevel::kError, "sessions_lost",
            {{"model", stepper->model().name()},
             {"error", page.status().message()}});
      } else if (!page->sessions.empty()) {
        saved += std::ssize(page->sessions);
        return ChunkOf(stepper->model().name(), *page);
      }
    }
    return std::nullopt;
  };
  absl::Status status = stamp.Renew();
  if (status.ok()) status = store.SaveSessions(next);
  dispatcher.Stop();
  RETURN_IF_ERROR(status);
  return saved;
}

absl::StatusOr<int64_t> ResumeSessions(Dispatcher& dispatcher, Store& store,
                                       DirectoryStamp stamp) {
  const bool copied = stamp.IsCopy();
  stamp.Remove();
  int64_t resumed = 0;
  RETURN_IF_ERROR(store.ResumeSessions([&](const std::string& model,
                                           const std::string& records) {
    api::ExportSessionsResponse saved;
    RETURN_IF_ERROR(ParseRecord(records, saved));
    if (copied) MarkAsCopies(saved);
    const auto stepper = dispatcher.Find(model);
    if (!stepper.ok()) return absl::OkStatus();  // Deleted as they were saved.
    ASSIGN_OR_RETURN(const int64_t count, OpenSavedSessions(saved, **stepper));
    resumed += count;
    return absl::OkStatus();
  }));
  return resumed;
}

}  // namespace reflexd
