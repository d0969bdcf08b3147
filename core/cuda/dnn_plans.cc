#include "core/cuda/dnn_plans.h"

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

constexpr int64_t kMaxConvolutionWorkspaceBytes = int64_t{256} << 20;

}  // namespace

absl::StatusOr<Dnn*> DnnPlans::On(const Stream& stream) {
  if (dnn_ == nullptr) {
    ASSIGN_OR_RETURN(home_, device_.NewStream(urgency_));
    ASSIGN_OR_RETURN(dnn_, device_.OpenDnn(home_));
  }
  if (current_ != stream.get()) {
    RETURN_IF_ERROR(dnn_->SetStream(stream.get()));
    current_ = stream.get();
  }
  return dnn_.get();
}

absl::Status DnnPlans::Leave(const Stream& stream) {
  return current_ == stream.get() ? On(home_).status() : absl::OkStatus();
}

absl::StatusOr<DnnPlans::Choice> DnnPlans::Choose(
    const ConvolutionProblem& problem) {
  if (const auto known = choices_.find(problem); known != choices_.end()) {
    return known->second;
  }
  absl::StatusOr<Choice> choice = Rank(problem);
  if (choice.ok() || absl::IsUnimplemented(choice.status())) {
    choices_.emplace(problem, choice);
  }
  return choice;
}

absl::StatusOr<DnnPlans::Choice> DnnPlans::Rank(
    const ConvolutionProblem& problem) {
  ASSIGN_OR_RETURN(const auto algorithms, dnn_->Algorithms(problem));
  for (const ConvolutionAlgorithm& algorithm : algorithms) {
    if (!algorithm.deterministic || algorithm.transforms) continue;
    const auto bytes = dnn_->WorkspaceBytes(problem, algorithm.id);
    if (absl::IsUnimplemented(bytes.status())) continue;
    RETURN_IF_ERROR(bytes.status());
    if (*bytes <= kMaxConvolutionWorkspaceBytes) {
      return Choice{algorithm.id, *bytes};
    }
  }
  return absl::UnimplementedError(
      "cuDNN has no direct, deterministic algorithm that fits");
}

}  // namespace reflexd::cuda
