#include "server/sessions/version_choice.h"

#include "absl/strings/str_format.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {

absl::StatusOr<const VersionPtr*> VersionChoice::ForToken(
    const StateToken& token) const {
  const uint64_t asked = request_.version;
  const VersionPtr* version = FindVersion(snapshot_, token.origin(),
                                          asked != 0 ? asked : token.version);
  // A token of format 1 does not name its statistics.
  const bool may_be_deleted =
      token.statistics == 0 && token.version <= snapshot_.deleted_through;
  if (version != nullptr && !may_be_deleted &&
      (*version)->plan().state_size() == std::ssize(token.state)) {
    return version;
  }
  if (learning_ != nullptr || IsLearningVersion(token.version) ||
      (asked == 0 && snapshot_.vacated.contains(token.version)))
    return nullptr;
  return absl::FailedPreconditionError(absl::StrFormat(
      "its state token is for weights or statistics that model '%s' does not "
      "have: another model's, or a removed version's; reset the session",
      snapshot_.name));
}

absl::Status VersionChoice::CheckAsked(const VersionPtr& version) const {
  if (request_.version == 0 || version == usual_) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "it is on version %d, not %d; a session changes version at a reset",
      version->number(), request_.version));
}

absl::Status VersionChoice::CheckNotRevoked(const Version& version) const {
  if (snapshot_.revoked.empty() ||
      !snapshot_.revoked.contains(version.number()))
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "it is on version %d, which is revoked; reset the session",
      version.number()));
}

bool VersionChoice::IsInCanary(const std::string& session) const {
  if (request_.version != 0 || learning_ != nullptr) return false;
  if (snapshot_.canary_sessions.contains(session)) return true;
  // No verdict counts exploring steps, so they would try the canary unwatched.
  if (request_.explore) return false;
  const uint64_t hash = Fingerprint::Of(session.data(), session.size()).low;
  return static_cast<double>(hash >> 11) * 0x1p-53 < snapshot_.canary_share;
}

}  // namespace reflexd
