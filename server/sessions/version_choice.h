#pragma once

#include "server/sessions/state_token.h"
#include "server/sessions/step_request.h"

namespace reflexd {

// Which versions one request's rows run on. It borrows all of its arguments.
class VersionChoice {
 public:
  // `asked` is the version that the request names, or the active one.
  VersionChoice(const ModelSnapshot& snapshot, const StepRequest& request,
                const VersionPtr& asked)
      : snapshot_(snapshot),
        request_(request),
        learning_(snapshot.LearningFor(request.explore, request.version)),
        usual_(learning_ != nullptr ? snapshot.learning : asked) {}

  // What a new episode gets, unless its session is in a canary.
  const VersionPtr& usual() const { return usual_; }

  const VersionPtr& ForNewEpisode(const std::string& session) const {
    return snapshot_.canary != nullptr && IsInCanary(session) ? snapshot_.canary
                                                              : usual_;
  }

  // Whether a session on `version` starts a new episode on another one.
  bool MustLeave(const Version& version, const std::string& session) const {
    if (learning_ != nullptr || version.learning())
      return &version != learning_;
    // A robot that asks for its version keeps it.
    return !snapshot_.vacated.empty() && request_.version == 0 &&
           snapshot_.vacated.contains(version.number()) &&
           ForNewEpisode(session).get() != &version;
  }

  // The version that can go on from the token's state. It is null if that is
  // gone, and the session would have left it anyway.
  absl::StatusOr<const VersionPtr*> ForToken(const StateToken& token) const;

  // Whether a session may go on where it is.
  absl::Status CheckAsked(const VersionPtr& version) const;
  absl::Status CheckNotRevoked(const Version& version) const;

 private:
  bool IsInCanary(const std::string& session) const;

  const ModelSnapshot& snapshot_;
  const StepRequest& request_;
  const Version* const learning_;  // Null unless the request follows it.
  const VersionPtr& usual_;
};

}  // namespace reflexd
