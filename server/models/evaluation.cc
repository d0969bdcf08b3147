#include "server/models/evaluation.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "core/base/status.h"
#include "core/plan/sequence.h"

namespace reflexd {

absl::StatusOr<Evaluation> Evaluation::Prepare(
    const ModelSnapshot& snapshot, uint64_t version,
    absl::Span<const InputTensor> inputs, uint64_t noise_key) {
  Evaluation evaluation;
  ASSIGN_OR_RETURN(evaluation.version_, snapshot.Find(version));
  RETURN_IF_ERROR(
      evaluation.inputs_.Bind(snapshot, *evaluation.version_, inputs));
  for (const InputTensor& input : inputs) {
    if (const auto index = input.values.FindNonFinite()) {
      return NonFiniteInput(*evaluation.version_, input, *index);
    }
  }
  RETURN_IF_ERROR(evaluation.inputs_.CheckValues(
      *evaluation.version_, 0, ElementCount(evaluation.leading_axes())));
  RETURN_IF_ERROR(CheckReplySize(ElementCount(evaluation.leading_axes()),
                                 evaluation.version_->plan().output_size()));
  ASSIGN_OR_RETURN(evaluation.guards_, snapshot.GuardsOf(*evaluation.version_));
  evaluation.violations_ = snapshot.violations;
  evaluation.reset_every_ = snapshot.reset_every;
  evaluation.noise_key_ = noise_key;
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
  size_t bytes = ElementCount(leading_axes()) * sizeof(float) *
                 version_->plan().output_size();
  for (const InputValues& port : inputs_.ports) bytes += port.size_in_bytes();
  return static_cast<int64_t>(bytes);
}

absl::Status Evaluation::Run(absl::Span<float* const> outputs,
                             const std::function<absl::Status()>& keep_going) {
  if (guards_ == nullptr) return RunModel(inputs_.ports, outputs, keep_going);
  ClampedInputs clamped;
  if (guards_->bounds_inputs()) RETURN_IF_ERROR(GuardInputs(clamped));
  RETURN_IF_ERROR(RunModel(clamped.Or(inputs_.ports), outputs, keep_going));
  if (guards_->bounds_action())
    RETURN_IF_ERROR(GuardActions(outputs[guards_->action_port()]));
  for (const GuardSet guards : clamped_)
    violations_->Add(guards, /*were_refused=*/false);
  return absl::OkStatus();
}

absl::Status Evaluation::GuardInputs(ClampedInputs& inputs) {
  const int64_t rows = ElementCount(leading_axes());
  for (int64_t row = 0; row < rows; ++row) {
    const GuardVerdict verdict =
        guards_->CheckInputs(*revision_, inputs_.ports, row);
    if (verdict.broken == 0) continue;
    RETURN_IF_ERROR(Note(row, verdict));
    guards_->ClampInputs(*revision_,
                         inputs.Edit(version_->plan(), inputs_.ports), row);
  }
  return absl::OkStatus();
}

absl::Status Evaluation::GuardActions(float* actions) {
  const int64_t sequences = leading_axes().back();
  const size_t size = guards_->action_size();
  std::vector<float> pose;
  for (int64_t row = 0; row < ElementCount(leading_axes()); ++row) {
    absl::Span<const float> before;
    if (guards_->bounds_change() && row >= sequences) {
      before = {actions + (row - sequences) * size, size};
    } else if (row < sequences) {
      guards_->ReadPose(inputs_.ports, row, pose);
      before = pose;
    }
    RETURN_IF_ERROR(
        Note(row, guards_->ClampAction(before, actions + row * size)));
  }
  return absl::OkStatus();
}

absl::Status Evaluation::Note(int64_t row, const GuardVerdict& verdict) {
  if (verdict.broken == 0) return absl::OkStatus();
  if (!verdict.refusal.ok()) {
    violations_->Add(verdict.broken, /*were_refused=*/true);
    return Within(absl::StrFormat("row %d", row), verdict.refusal);
  }
  clamped_.resize(ElementCount(leading_axes()));
  clamped_[row] |= verdict.broken;
  return absl::OkStatus();
}

absl::Status Evaluation::RunModel(
    absl::Span<const InputValues> inputs, absl::Span<float* const> outputs,
    const std::function<absl::Status()>& keep_going) const {
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version_->evaluation_lanes().Acquire());
  const int64_t rows = leading_axes().back();
  const int64_t steps = ElementCount(leading_axes()) / rows;
  const auto period = static_cast<int64_t>(
      reset_every_ == 0 ? steps : std::min<uint64_t>(reset_every_, steps));
  const Plan& plan = version_->plan();
  absl::InlinedVector<InputValues, 8> from(inputs.size());
  absl::InlinedVector<float*, 8> to(outputs.begin(), outputs.end());
  for (int64_t first = 0; first < steps; first += period) {
    const int64_t count = std::min(period, steps - first);
    for (size_t port = 0; port < from.size(); ++port) {
      const int64_t size = rows * plan.inputs[port].size;
      from[port] = inputs[port].subspan(first * size, count * size);
    }
    // Each run counts its steps from 0, and must not repeat the noise.
    const uint64_t key =
        first == 0 ? noise_key_ : SequenceStepKey(noise_key_, -1, first);
    RETURN_IF_ERROR(RunSequences(version_->executable(), *lane,
                                 {.steps = count,
                                  .rows = rows,
                                  .inputs = from,
                                  .outputs = to,
                                  .normalizers = &revision_->normalizers,
                                  .keep_going = keep_going,
                                  .noise_key = key}));
    for (size_t port = 0; port < to.size(); ++port)
      to[port] += count * rows * plan.outputs[port].size;
  }
  return absl::OkStatus();
}

}  // namespace reflexd
