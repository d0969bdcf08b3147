#pragma once

#include <cstdint>
#include <string>

#include "reflex/v1/inference.pb.h"

namespace reflexd::client {

// One robot's side of the step table: what to send so that a step runs on the
// state after the last step whose action the robot got, and on no other.
// tests/data/client_rules.json states the rules, for every client.
//
// The token is that state, and the mark is its name. Every request has the
// mark, which the server checks. The token is left out while the server is
// likely to hold the state.
class Episode {
 public:
  Episode();

  void Reset() { token_.clear(); }

  // Appends this robot's number, reset, mark and state.
  void AddTo(reflex::v1::EvaluateStepRequest& request) const;

  // The request was refused for this row. Whether to send it again.
  bool OnRefusal(const reflex::v1::StepError& error);
  // The stream broke, and the step will be sent again on another.
  void OnNewStream() { server_has_state_ = false; }

  // Each step ends with one of these. A `mark` of 0 is none.
  void Commit(std::string& token, uint32_t mark);
  void Abandon();

 private:
  uint64_t number_ = 0;
  std::string token_;  // Empty if the step starts an episode.
  uint32_t mark_;
  bool server_has_state_ = false;
};

}  // namespace reflexd::client
