#include "tests/e2e/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <stdexcept>

#include "absl/strings/cord.h"
#include "client/cpp/before_connecting.h"
#include "grpc/health/v1/health.pb.h"

namespace reflexd {
namespace {

class GenericCall final : public RawCall {
 public:
  GenericCall(grpc::GenericStub& stub, const std::string& method,
              std::chrono::milliseconds timeout) {
    context_.set_deadline(std::chrono::system_clock::now() + timeout);
    stream_ = stub.PrepareCall(&context_, "/" + method, &queue_);
    stream_->StartCall(this);
    Complete();
  }

  ~GenericCall() override {
    if (!finished_) {
      context_.TryCancel();
      Finish().IgnoreError();
    }
    stream_.reset();
    queue_.Shutdown();
    Complete();
  }

  bool WriteBytes(const std::string& bytes) override {
    const grpc::Slice slice(bytes);
    stream_->Write(grpc::ByteBuffer(&slice, 1), this);
    return Complete();
  }

  bool Read(google::protobuf::Message& message) override {
    grpc::ByteBuffer buffer;
    grpc::Slice slice;
    stream_->Read(&buffer, this);
    return Complete() && buffer.DumpToSingleSlice(&slice).ok() &&
           message.ParseFromArray(slice.begin(),
                                  static_cast<int>(slice.size()));
  }

  void CloseWrites() override {
    stream_->WritesDone(this);
    Complete();
  }

  absl::Status Finish() override {
    finished_ = true;
    grpc::Status status;
    stream_->Finish(&status, this);
    Complete();
    absl::Status result(static_cast<absl::StatusCode>(status.error_code()),
                        status.error_message());
    if (!status.error_details().empty()) {
      result.SetPayload("details", absl::Cord(status.error_details()));
    }
    return result;
  }

 private:
  bool Complete() {
    void* tag = nullptr;
    bool ok = false;
    return queue_.Next(&tag, &ok) && ok;
  }

  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  bool finished_ = false;
};

}  // namespace

struct TestClient::Channel {
  grpc::GenericStub stub;
};

TestClient::TestClient(const std::string& address) {
  client::BeforeConnecting();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  channel_ = std::make_shared<Channel>(
      Channel{grpc::GenericStub(grpc::CreateCustomChannel(
          "ipv4:" + address, grpc::InsecureChannelCredentials(), arguments))});
}

std::unique_ptr<RawCall> TestClient::Open(
    const std::string& method, std::chrono::milliseconds timeout) const {
  return std::make_unique<GenericCall>(channel_->stub, method, timeout);
}

absl::StatusOr<api::EvaluateResponse> TestClient::Evaluate(
    const api::EvaluateRequest& request) const {
  return Unary<api::EvaluateResponse>("reflex.v1.Inference/Evaluate", request);
}

absl::StatusOr<api::EvaluateStepResponse> TestClient::Step(
    const api::EvaluateStepRequest& request) const {
  return Unary<api::EvaluateStepResponse>("reflex.v1.Inference/EvaluateStep",
                                          request);
}

std::unique_ptr<RawCall> TestClient::OpenSteps() const {
  return Open("reflex.v1.Inference/StreamSteps");
}

absl::StatusOr<api::ModelInfo> TestClient::GetModel(const std::string& model,
                                                    uint64_t version) const {
  api::GetModelRequest request;
  request.set_model(model);
  request.set_version(version);
  const auto response =
      Unary<api::GetModelResponse>("reflex.v1.Models/GetModel", request);
  if (!response.ok()) return response.status();
  return response->model();
}

absl::StatusOr<std::string> TestClient::Health(
    const std::string& service) const {
  using Response = grpc::health::v1::HealthCheckResponse;
  grpc::health::v1::HealthCheckRequest request;
  request.set_service(service);
  const auto response = Unary<Response>("grpc.health.v1.Health/Check", request);
  if (!response.ok()) return response.status();
  return Response::ServingStatus_Name(response->status());
}

api::EvaluateStepResponse Exchange(RawCall& stream,
                                   const api::EvaluateStepRequest& request) {
  api::EvaluateStepResponse response;
  if (stream.Write(request) && stream.Read(response)) return response;
  throw std::runtime_error("the stream ended: " + stream.Finish().ToString());
}

api::EvaluateStepRequest StepRequestFor(
    const std::string& model, const std::vector<std::string>& sessions,
    absl::Span<const float> values, const std::vector<uint64_t>& steps) {
  api::EvaluateStepRequest request;
  request.set_model(model);
  request.mutable_sessions()->Assign(sessions.begin(), sessions.end());
  request.mutable_steps()->Assign(steps.begin(), steps.end());
  request.add_inputs()->mutable_values()->Assign(values.begin(), values.end());
  return request;
}

api::EvaluateRequest EvaluateRequestFor(const std::string& model,
                                        absl::Span<const int64_t> shape,
                                        absl::Span<const float> values) {
  api::EvaluateRequest request;
  request.set_model(model);
  api::Tensor& input = *request.add_inputs();
  input.mutable_shape()->Assign(shape.begin(), shape.end());
  input.mutable_values()->Assign(values.begin(), values.end());
  return request;
}

}  // namespace reflexd
