#pragma once

#include <cstdint>
#include <string>

#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

// One robot's side of the step table: what to send so that a step runs on the
// state after the last step whose action the robot got, and on no other.
//
// The token is that state. It is left out of a request only when this very
// stream answered the step before, as then the server's copy is known to be the
// same. Any other server may hold a step that was given up, or the session of
// an earlier program with this id.
class Episode {
 public:
  void Reset();

  // Appends this robot's number, reset and state.
  void AddTo(reflex::v1::EvaluateStepRequest& request);

  // The request was refused for this row. Whether to send it again.
  bool OnRefusal(const reflex::v1::StepError& error);
  // The stream broke, and the step will be sent again on another.
  void OnNewStream();

  // Each step ends with one of these.
  void Commit(std::string& token);
  void Abandon();

 private:
  uint64_t number_ = 0;
  bool fresh_ = true;  // The step starts an episode.
  std::string token_;
  bool server_has_state_ = false;
  // This number went out without the token, so it may have run in that form.
  bool sent_bare_ = false;
  // A new stream's server has run this number: ask for its stored reply.
  bool repeat_bare_ = false;
};

}  // namespace reflexd::client
