#include "server/models/evaluation.h"

#include <utility>

#include "core/base/status.h"
#include "core/plan/sequence.h"

namespace reflexd {

absl::StatusOr<Evaluation> Evaluation::Prepare(
    const Lineup& lineup, uint64_t version,
    absl::Span<const InputTensor> inputs) {
  Evaluation evaluation;
  ASSIGN_OR_RETURN(evaluation.version_, lineup.Find(version));
  RETURN_IF_ERROR(
      evaluation.inputs_.Bind(lineup, *evaluation.version_, inputs));
  for (const InputTensor& input : inputs) {
    if (const auto index = FindNonFinite(input.values)) {
      return NonFiniteInput(input, *index);
    }
  }
  RETURN_IF_ERROR(evaluation.inputs_.CheckWholeNumbers(
      *evaluation.version_, 0, ElementCount(evaluation.leading_axes())));
  RETURN_IF_ERROR(CheckReplySize(ElementCount(evaluation.leading_axes()),
                                 evaluation.version_->plan().output_size()));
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

absl::Status Evaluation::Run(absl::Span<float* const> outputs,
                             std::function<absl::Status()> keep_going) const {
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version_->evaluation_lanes().Acquire());
  const int64_t rows = leading_axes().back();
  return RunSequences(version_->executable(), *lane,
                      {.steps = ElementCount(leading_axes()) / rows,
                       .rows = rows,
                       .inputs = inputs_.ports,
                       .outputs = outputs,
                       .normalizers = &revision_->normalizers,
                       .keep_going = std::move(keep_going)});
}

}  // namespace reflexd
