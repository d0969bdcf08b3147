#pragma once

#include <grpcpp/completion_queue.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflex/v1/inference.grpc.pb.h"

namespace cartpole {

// One robot's session on a StreamSteps call, with numbered steps. It uses
// gRPC's asynchronous interface because a blocking read has no time limit.
// Not thread-safe.
class PolicyStream {
 public:
  PolicyStream(const std::shared_ptr<grpc::Channel>& channel,
               const std::string& model, const std::string& session);
  ~PolicyStream();

  // The action, which is valid until the next step. `reset` starts from the
  // initial state. Do not step again after an error.
  absl::StatusOr<absl::Span<const float>> Step(
      absl::Span<const float> observation, bool reset);

 private:
  // Whether the one pending operation succeeded in time.
  bool Await();

  reflex::v1::Inference::Stub stub_;
  reflex::v1::EvaluateStepRequest request_;
  reflex::v1::EvaluateStepResponse response_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<
      reflex::v1::EvaluateStepRequest, reflex::v1::EvaluateStepResponse>>
      stream_;
};

}  // namespace cartpole
