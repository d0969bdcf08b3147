// What a team would write for itself: gRPC's synchronous API, ONNX Runtime and
// a map of states. It checks no step numbers. Prints its port.
//
//   onnx_server MODEL.onnx

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <iostream>
#include <mutex>
#include <unordered_map>

#include "reflex/v1/inference.grpc.pb.h"
#include "tests/bench/peers/listen.h"
#include "tests/bench/peers/onnx_policy.h"

namespace {

using Request = reflex::v1::EvaluateStepRequest;
using Response = reflex::v1::EvaluateStepResponse;

class Service final : public reflex::v1::Inference::Service {
 public:
  explicit Service(const std::string& path) : policy_(path) {}

  grpc::Status StreamSteps(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<Response, Request>* stream) override {
    Request request;
    Response response;
    while (stream->Read(&request)) {
      if (request.inputs_size() != 1 ||
          request.inputs(0).values_size() !=
              request.sessions_size() * policy_.input_size()) {
        return {grpc::INVALID_ARGUMENT, "wrong size"};
      }
      response.Clear();
      Step(request, *response.add_outputs());
      stream->Write(response);
    }
    return grpc::Status::OK;
  }

 private:
  void Step(const Request& request, reflex::v1::Tensor& output) {
    const int rows = request.sessions_size();
    const int64_t size = policy_.state_size();
    std::vector<float> state(rows * size);
    std::vector<float> next(rows * size);
    std::vector<float*> kept(rows);
    for (int row = 0; row < rows; ++row) {
      const std::lock_guard lock(mutex_);
      kept[row] =
          states_.try_emplace(request.sessions(row), size).first->second.data();
      std::copy_n(kept[row], size, state.data() + row * size);
    }
    output.mutable_values()->Resize(
        rows * static_cast<int>(policy_.output_size()), 0);
    auto binding =
        policy_.Bind(rows, request.inputs(0).values().data(), state.data(),
                     output.mutable_values()->mutable_data(), next.data());
    policy_.Run(binding);
    for (int row = 0; row < rows; ++row)
      std::copy_n(next.data() + row * size, size, kept[row]);
  }

  reflexd::OnnxPolicy policy_;
  std::mutex mutex_;  // Guards the map, but not a state.
  std::unordered_map<std::string, std::vector<float>> states_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  Service service(argv[1]);
  grpc::ServerBuilder builder;
  int port = 0;
  reflexd::ListenAsPeer(builder, port);
  builder.RegisterService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  std::cout << port << std::endl;
  server->Wait();
}
