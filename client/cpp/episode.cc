#include "client/cpp/episode.h"

#include "absl/status/status.h"

namespace reflexd::client {

void Episode::Reset() {
  fresh_ = true;
  server_has_state_ = false;
}

void Episode::AddTo(reflex::v1::EvaluateStepRequest& request) {
  request.add_steps(number_);
  request.add_resets(fresh_);
  std::string& state = *request.add_states();
  if (server_has_state_ || repeat_bare_) {
    sent_bare_ = true;
  } else if (!fresh_) {
    state = token_;
  }
}

bool Episode::OnRefusal(const reflex::v1::StepError& error) {
  const bool lost =
      error.code() == static_cast<int>(absl::StatusCode::kNotFound);
  if (!lost && !error.has_expected_step()) return false;
  if (server_has_state_ || repeat_bare_) {
    // The server's copy is gone, stale or someone else's.
    server_has_state_ = repeat_bare_ = sent_bare_ = false;
  } else if (error.expected_step() <= number_) {
    return false;
  } else if (sent_bare_ && error.expected_step() == number_ + 1) {
    // Most likely only the reply was lost, and the step must not run twice.
    repeat_bare_ = true;
    return true;
  }
  if (error.expected_step() > number_) {
    number_ = error.expected_step();
    sent_bare_ = false;
  }
  return true;
}

void Episode::OnNewStream() { server_has_state_ = repeat_bare_ = false; }

void Episode::Commit(std::string& token) {
  Abandon();
  token_.swap(token);
  fresh_ = false;
  server_has_state_ = true;
}

void Episode::Abandon() {
  ++number_;
  server_has_state_ = repeat_bare_ = sent_bare_ = false;
}

}  // namespace reflexd::client
