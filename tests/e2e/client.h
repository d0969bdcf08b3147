#pragma once

// A plain gRPC client. It keeps gRPC's headers out of the tests, which then
// compile in half the time.

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "reflex/v1/inference.pb.h"
#include "reflex/v1/models.pb.h"

namespace reflexd {

namespace api = ::reflex::v1;

// One call of any kind, on which messages are written and read in turn.
class RawCall {
 public:
  virtual ~RawCall() = default;  // Cancels the call if it has not ended.

  virtual bool WriteBytes(const std::string& bytes) = 0;
  bool Write(const google::protobuf::Message& message) {
    return WriteBytes(message.SerializeAsString());
  }
  virtual bool Read(google::protobuf::Message& message) = 0;
  virtual void CloseWrites() = 0;
  // Binary details, if any, are the payload named "details".
  virtual absl::Status Finish() = 0;
};

// A connection of its own, with gRPC's default limits. Thread-safe.
class TestClient {
 public:
  explicit TestClient(const std::string& address);

  // `method` is "reflex.v1.Inference/StreamSteps" or the like.
  std::unique_ptr<RawCall> Open(
      const std::string& method,
      std::chrono::milliseconds timeout = std::chrono::minutes(5)) const;

  template <typename Response>
  absl::StatusOr<Response> Unary(
      const std::string& method,
      const google::protobuf::Message& request) const {
    const std::unique_ptr<RawCall> call = Open(method);
    Response response;
    call->Write(request);
    call->CloseWrites();
    call->Read(response);
    const absl::Status status = call->Finish();
    if (!status.ok()) return status;
    return response;
  }

  absl::StatusOr<api::EvaluateResponse> Evaluate(
      const api::EvaluateRequest& request) const;
  absl::StatusOr<api::EvaluateStepResponse> Step(
      const api::EvaluateStepRequest& request) const;
  std::unique_ptr<RawCall> OpenSteps() const;
  absl::StatusOr<api::ModelInfo> GetModel(const std::string& model,
                                          uint64_t version = 0) const;
  // "SERVING" or "NOT_SERVING".
  absl::StatusOr<std::string> Health(const std::string& service = "") const;

 private:
  struct Channel;
  std::shared_ptr<Channel> channel_;
};

// One request and its response on a stream of steps. A broken stream ends the
// test.
api::EvaluateStepResponse Exchange(RawCall& stream,
                                   const api::EvaluateStepRequest& request);

api::EvaluateStepRequest StepRequestFor(
    const std::string& model, const std::vector<std::string>& sessions,
    absl::Span<const float> values, const std::vector<uint64_t>& steps = {});
api::EvaluateRequest EvaluateRequestFor(const std::string& model,
                                        absl::Span<const int64_t> shape,
                                        absl::Span<const float> values);

}  // namespace reflexd
