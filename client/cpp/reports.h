#pragma once

#include <cstdint>
#include <vector>

#include "reflex/v1/inference.pb.h"
#include "reflexd/session.h"

namespace reflexd::client {

// Sums up each robot's episode, and keeps its reports in the session's request
// until a server has accepted them.
class Reports {
 public:
  explicit Reports(size_t rows) : tallies_(rows) {}

  // After each step that succeeds, whose rows are described by `rows`.
  void OnStep(absl::Span<const RowInfo> rows,
              reflex::v1::EvaluateStepRequest& request);
  void OnClose() { can_report_ = false; }

  // `action` is the first output of that step.
  absl::Status Add(const Outcomes& outcomes, absl::Span<const RowInfo> rows,
                   absl::Span<const float> action,
                   reflex::v1::EvaluateStepRequest& request);

 private:
  struct Tally {
    double total_reward = 0;
    uint64_t steps = 0;
    uint64_t version = 0;
    bool mixed = false;
  };

  std::vector<Tally> tallies_;
  bool can_report_ = false;
};

bool EndsEpisode(const Outcomes& outcomes, size_t row);

}  // namespace reflexd::client
