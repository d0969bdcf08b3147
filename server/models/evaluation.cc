#include "server/models/evaluation.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "core/base/status.h"
#include "core/plan/sequence.h"

namespace reflexd {

absl::StatusOr<Evaluation> Evaluation::Prepare(
    const ModelSnapshot& snapshot, uint64_t version,
    absl::Span<const InputTensor> inputs) {
  Evaluation evaluation;
  ASSIGN_OR_RETURN(evaluation.version_, snapshot.Find(version));
  RETURN_IF_ERROR(
      evaluation.inputs_.Bind(snapshot, *evaluation.version_, inputs));
  for (const InputTensor& input : inputs) {
    if (const auto index = FindNonFinite(input.values)) {
      return NonFiniteInput(input, *index);
    }
  }
  RETURN_IF_ERROR(evaluation.inputs_.CheckWholeNumbers(
      *evaluation.version_, 0, ElementCount(evaluation.leading_axes())));
  RETURN_IF_ERROR(CheckReplySize(ElementCount(evaluation.leading_axes()),
                                 evaluation.version_->plan().output_size()));
  evaluation.reset_every_ = snapshot.reset_every;
  evaluation.revision_ = evaluation.version_->revision();
  evaluation.version_->MarkUsed(Clock().Now());
  return evaluation;
}

double Evaluation::EstimateSeconds() const {
  const int64_t rows = leading_axes().back();
  const int64_t steps = ElementCount(leading_axes()) / rows;
  return static_cast<double>(steps) * version_->EstimateSeconds(rows);
}

int64_t Evaluation::bytes() const {
  return ElementCount(leading_axes()) * int64_t{sizeof(float)} *
         (version_->plan().input_size() + version_->plan().output_size());
}

absl::Status Evaluation::Run(
    absl::Span<float* const> outputs,
    const std::function<absl::Status()>& keep_going) const {
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version_->evaluation_lanes().Acquire());
  const int64_t rows = leading_axes().back();
  const int64_t steps = ElementCount(leading_axes()) / rows;
  const auto period = static_cast<int64_t>(
      reset_every_ == 0 ? steps : std::min<uint64_t>(reset_every_, steps));
  const Plan& plan = version_->plan();
  absl::InlinedVector<const float*, 8> from(inputs_.ports.begin(),
                                            inputs_.ports.end());
  absl::InlinedVector<float*, 8> to(outputs.begin(), outputs.end());
  for (int64_t first = 0; first < steps; first += period) {
    const int64_t count = std::min(period, steps - first);
    RETURN_IF_ERROR(RunSequences(version_->executable(), *lane,
                                 {.steps = count,
                                  .rows = rows,
                                  .inputs = from,
                                  .outputs = to,
                                  .normalizers = &revision_->normalizers,
                                  .keep_going = keep_going}));
    for (size_t port = 0; port < from.size(); ++port)
      from[port] += count * rows * plan.inputs[port].size;
    for (size_t port = 0; port < to.size(); ++port)
      to[port] += count * rows * plan.outputs[port].size;
  }
  return absl::OkStatus();
}

}  // namespace reflexd
