#pragma once

#include <map>
#include <memory>

#include "core/cuda/device.h"

namespace reflexd::cuda {

// A cuDNN handle, with what it has worked out for each problem. All queues that
// serve share one, so a layer is planned once for all lanes, versions and
// models that have its shape. Use it under Device::Exclusively or
// Device::Capture, and let go of it outside.
class DnnPlans {
 public:
  struct Choice {
    int algorithm = 0;
    int64_t workspace_bytes = 0;
  };

  DnnPlans(Device& device, Urgency urgency)
      : device_(device), urgency_(urgency) {}

  // The handle, for work on `stream`. Loads cuDNN at the first call.
  absl::StatusOr<Dnn*> On(const Stream& stream);
  // Call it before a stream that was given to On is destroyed.
  absl::Status Leave(const Stream& stream);

  // UNIMPLEMENTED if cuDNN has nothing suitable. Call On first.
  absl::StatusOr<Choice> Choose(const ConvolutionProblem& problem);
  // Makes that the answer, for a choice that cuDNN then would not run.
  void Decline(const ConvolutionProblem& problem, absl::Status cause) {
    choices_.insert_or_assign(problem, std::move(cause));
  }

 private:
  absl::StatusOr<Choice> Rank(const ConvolutionProblem& problem);

  Device& device_;
  const Urgency urgency_;
  Stream home_;  // Runs nothing. The handle needs a stream that outlives it.
  Owned<Dnn> dnn_;
  StreamHandle current_ = nullptr;
  std::map<ConvolutionProblem, absl::StatusOr<Choice>> choices_;
};

}  // namespace reflexd::cuda
