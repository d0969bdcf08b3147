#include "client/cpp/episode.h"

#include <algorithm>
#include <random>

#include "absl/status/status.h"

namespace reflexd::client {
namespace {

// So that an earlier program's first step does not pass for this one's.
uint32_t RandomMark() {
  thread_local std::minstd_rand random{std::random_device()()};
  return random();
}

}  // namespace

Episode::Episode() : mark_(RandomMark()) {}

void Episode::AddTo(reflex::v1::EvaluateStepRequest& request) const {
  request.add_steps(number_);
  request.add_resets(token_.empty());
  request.add_marks(mark_);
  std::string& state = *request.add_states();
  if (!server_has_state_) state = token_;
}

bool Episode::OnRefusal(const reflex::v1::StepError& error) {
  const bool lost =
      error.code() == static_cast<int>(absl::StatusCode::kNotFound);
  if (!lost && !error.has_expected_step()) return false;
  const bool changes =
      (server_has_state_ && !token_.empty()) || error.expected_step() > number_;
  server_has_state_ = false;
  number_ = std::max(number_, error.expected_step());
  return changes;
}

void Episode::Commit(std::string& token, uint32_t mark) {
  ++number_;
  token_.swap(token);
  server_has_state_ = mark != 0;
  if (mark != 0) mark_ = mark;
}

void Episode::Abandon() {
  ++number_;
  server_has_state_ = false;
}

}  // namespace reflexd::client
