#include "reflexd/client.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/tensors.h"
#include "client/cpp/wire.h"
#include "reflex/v1/inference.pb.h"

namespace reflexd::client {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;
using google::protobuf::MethodDescriptor;

// The pause doubles each time: about three seconds in all.
constexpr int kMaxResends = 5;
constexpr std::chrono::milliseconds kFirstResendPause(100);

const MethodDescriptor* FindMethod(const Descriptor& request,
                                   const Descriptor& reply) {
  for (const char* name : {"reflex.v1.Inference", "reflex.v1.Models",
                           "reflex.v1.Training", "grpc.health.v1.Health"}) {
    const auto* service = request.file()->pool()->FindServiceByName(name);
    for (int i = 0; service != nullptr && i < service->method_count(); ++i) {
      const MethodDescriptor* method = service->method(i);
      if (method->input_type() == &request && method->output_type() == &reply) {
        return method;
      }
    }
  }
  return nullptr;
}

class BlockingCall final : public Call {
 public:
  BlockingCall(const Link& link, const MethodDescriptor& method,
               const CallOptions& options)
      : wire_(queue_, link,
              absl::StrCat("/", method.service()->full_name(), "/",
                           method.name()),
              options.routing_key),
        timeout_(options.timeout),
        two_way_(method.client_streaming() && method.server_streaming()) {}

  bool Write(const Message& request) override {
    if (!writable()) return false;
    wire_.StartWrite(request);
    started_ = true;
    return Settle() && !wire_.write_failed();
  }

  bool Read(Message& reply) override {
    if (!two_way_ || !started_) Close();
    if (!Receive()) return false;
    if (!wire_.Take(reply)) {
      failure_ = absl::InternalError(
          "the reply is damaged; check that the server is reflexd");
    }
    return failure_.ok();
  }

  absl::Status Finish() {
    Close();
    while (Receive()) {
    }
    return failure_.ok() ? wire_.Finish(After(timeout_)) : failure_;
  }

 private:
  bool writable() const {
    return failure_.ok() && !closed_ && !wire_.write_failed();
  }

  void Close() {
    if (!writable()) return;
    closed_ = true;
    wire_.StartClose();
    Settle();
  }

  bool Receive() {
    if (!failure_.ok()) return false;
    wire_.StartRead();
    return Settle() && !wire_.read_failed();
  }

  bool Settle() {
    if ((wire_.writing() || wire_.reading()) &&
        !queue_.Await(After(timeout_))) {
      failure_ = absl::DeadlineExceededError("no reply in time");
    }
    return failure_.ok();
  }

  CallQueue queue_;
  Wire wire_;
  const std::chrono::nanoseconds timeout_;
  const bool two_way_;
  bool started_ = false;
  bool closed_ = false;
  absl::Status failure_;
};

}  // namespace

Client::Client(std::shared_ptr<Transport> transport)
    : transport_(std::move(transport)) {}

absl::StatusOr<Client> Client::Connect(const ClientOptions& options) {
  auto transport = Transport::Open(options);
  if (!transport.ok()) return transport.status();
  return Client(*std::move(transport));
}

const std::string& Client::server() const {
  return transport_->options().server;
}

absl::StatusOr<std::vector<Output>> Client::Evaluate(
    const std::string& model, const std::vector<Input>& inputs,
    uint64_t version, const CallOptions& options) const {
  reflex::v1::EvaluateRequest request;
  request.set_model(model);
  request.set_version(version);
  WriteInputs(inputs, *request.mutable_inputs(), *request.mutable_frames());
  const auto reply = Unary<reflex::v1::EvaluateResponse>(request, options);
  if (!reply.ok()) return reply.status();
  std::vector<Output> outputs;
  ReadOutputs(reply->outputs(), outputs);
  return outputs;
}

absl::Status Client::Converse(const Descriptor& request,
                              const Descriptor& reply, const Conversation& talk,
                              const CallOptions& options) const {
  const MethodDescriptor* method = FindMethod(request, reply);
  if (method == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "no method takes ", request.name(), " and gives ", reply.name()));
  }
  absl::Status status;
  for (int resends = 0;; ++resends) {
    const std::shared_ptr<const Link> link = transport_->link();
    if (resends == 0 || transport_->AwaitConnection().ok()) {
      BlockingCall call(*link, *method, options);
      if (status = talk(call); !status.ok()) return status;
      status = Explain(transport_->options(), call.Finish());
    }
    if (absl::IsUnavailable(status) || absl::IsUnauthenticated(status)) {
      transport_->Renew(*link);
    }
    if (!absl::IsUnavailable(status) || !options.resend ||
        resends == kMaxResends) {
      return status;
    }
    std::this_thread::sleep_for(kFirstResendPause * (1 << resends));
  }
}

}  // namespace reflexd::client
