#include "client/cpp/call.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/channel.h"

namespace reflexd::client {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;

// Asynchronous underneath, because only that lets each wait have a time limit.
class QueuedCall final : public Call {
 public:
  QueuedCall(std::shared_ptr<grpc::Channel> channel, std::string method,
             std::chrono::nanoseconds patience)
      : method_(std::move(method)),
        patience_(patience),
        stub_(std::move(channel)),
        stream_(stub_.PrepareCall(&context_, method_, &queue_)) {
    stream_->StartCall(this);
    writable_ = Await();
  }

  ~QueuedCall() override {
    if (finished_) return;
    context_.TryCancel();
    Finish().IgnoreError();
  }

  bool Write(const Message& request) override {
    if (!writable_) return false;
    stream_->Write(request, this);
    return writable_ = Await();
  }

  bool Read(Message& reply) override {
    if (std::exchange(writable_, false)) {
      stream_->WritesDone(this);
      Await();
    }
    stream_->Read(&reply, this);
    return Await();
  }

  absl::Status Finish() override {
    finished_ = true;
    grpc::Status status;
    stream_->Finish(&status, this);
    Await();
    return late_ && !status.ok() ? absl::DeadlineExceededError("no reply")
                                 : FromGrpc(status);
  }

 private:
  // Whether the one pending operation succeeded.
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, DeadlineIn(patience_)) ==
        grpc::CompletionQueue::TIMEOUT) {
      late_ = true;
      context_.TryCancel();
      queue_.Next(&tag, &ok);
    }
    return ok;
  }

  const std::string method_;
  const std::chrono::nanoseconds patience_;
  grpc::TemplatedGenericStub<Message, Message> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Message, Message>> stream_;
  bool writable_ = false;
  bool late_ = false;
  bool finished_ = false;
};

class ChannelLink final : public Link {
 public:
  explicit ChannelLink(std::shared_ptr<grpc::Channel> channel)
      : channel_(std::move(channel)) {}

  absl::StatusOr<std::unique_ptr<Call>> Start(
      const Descriptor& request, const Descriptor& reply,
      std::chrono::nanoseconds patience) const override {
    for (const char* name :
         {"reflex.v1.Inference", "reflex.v1.Models", "reflex.v1.Training"}) {
      const auto* service = request.file()->pool()->FindServiceByName(name);
      for (int i = 0; service != nullptr && i < service->method_count(); ++i) {
        const auto& method = *service->method(i);
        if (method.input_type() == &request && method.output_type() == &reply) {
          return std::make_unique<QueuedCall>(
              channel_, absl::StrCat("/", name, "/", method.name()), patience);
        }
      }
    }
    return absl::InternalError(absl::StrCat("no method takes ", request.name(),
                                            " and gives ", reply.name()));
  }

 private:
  const std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> Link::Open(
    const std::string& address, std::chrono::nanoseconds timeout) {
  auto channel = Connect(address, timeout);
  if (!channel.ok()) return channel.status();
  return std::make_unique<ChannelLink>(*std::move(channel));
}

}  // namespace reflexd::client
