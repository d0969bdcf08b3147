#pragma once

#include <functional>
#include <vector>

#include "server/models/inputs.h"

namespace reflexd {

// A run from the initial state, which touches no session. The model's guards
// hold for it, with each sequence as an episode.
class Evaluation {
 public:
  // Checks the request. It borrows the inputs' values until Run returns.
  static absl::StatusOr<Evaluation> Prepare(
      const ModelSnapshot& snapshot, uint64_t version,
      absl::Span<const InputTensor> inputs, uint64_t noise_key = 0);

  const Version& version() const { return *version_; }
  uint64_t revision() const { return revision_->number; }
  const Shape& leading_axes() const { return inputs_.leading; }
  double EstimateSeconds() const;
  // Of its inputs and outputs.
  int64_t bytes() const;

  // Fills a buffer for each output port. An error from `keep_going` ends it.
  absl::Status Run(absl::Span<float* const> outputs,
                   const std::function<absl::Status()>& keep_going);
  // After Run: empty, or for each row the guards that clamped it.
  const std::vector<GuardSet>& clamped() const { return clamped_; }

 private:
  absl::Status RunModel(absl::Span<const InputValues> inputs,
                        absl::Span<float* const> outputs,
                        const std::function<absl::Status()>& keep_going) const;
  absl::Status GuardInputs(ClampedInputs& inputs);
  absl::Status GuardActions(float* actions);
  absl::Status Note(int64_t row, const GuardVerdict& verdict);

  VersionPtr version_;
  RevisionPtr revision_;
  BoundInputs inputs_;
  uint64_t reset_every_ = 0;
  uint64_t noise_key_ = 0;
  std::shared_ptr<const Guards> guards_;  // May be null.
  std::shared_ptr<GuardCounts> violations_;
  std::vector<GuardSet> clamped_;
};

}  // namespace reflexd
