#include "client/load/unary_pipe.h"

#include "reflex/v1/inference.grpc.pb.h"

namespace reflexd {
namespace {

using reflex::v1::EvaluateStepResponse;

class UnaryPipe final : public client::Pipe {
 public:
  explicit UnaryPipe(const client::PipeTarget& target)
      : target_(target), stub_(target.link.channel()) {}
  ~UnaryPipe() override {
    if (call_ != nullptr) target_.queue.Abandon(std::move(call_));
  }

  bool CanSend() const override { return call_ == nullptr; }
  bool has_failed() const override { return false; }

  void Send(const reflex::v1::EvaluateStepRequest& request) override {
    unanswered_ = 1;
    call_ = std::make_unique<Call>();
    call_->owner = target_.owner;
    target_.link.AddHeaders(target_.routing_key, call_->context);
    call_->reader =
        stub_.AsyncEvaluateStep(&call_->context, request, target_.queue.get());
    call_->reader->Finish(&call_->reply, &call_->status,
                          call_->finish.Begin(*call_));
  }

  News Poll(EvaluateStepResponse& reply, client::Deadline /*now*/) override {
    if (call_ == nullptr || call_->finish.pending) return News::kNone;
    unanswered_ = 0;
    const std::unique_ptr<Call> call = std::move(call_);
    reply.Swap(&call->reply);
    if (!call->status.ok()) {  // As a stream would report it.
      reply.mutable_error()->set_code(call->status.error_code());
      reply.mutable_error()->set_message(call->status.error_message());
    }
    return News::kReply;
  }

  void Wait(client::Deadline deadline, client::Deadline rough_limit) override {
    target_.queue.Await(deadline, rough_limit);
  }

  absl::Status status() const override { return absl::OkStatus(); }

 private:
  struct Call : client::CallState {
    std::unique_ptr<grpc::ClientAsyncResponseReader<EvaluateStepResponse>>
        reader;
    EvaluateStepResponse reply;
    grpc::Status status;
    Operation finish;
  };

  const client::PipeTarget target_;
  reflex::v1::Inference::Stub stub_;
  std::unique_ptr<Call> call_;
};

}  // namespace

std::unique_ptr<client::Pipe> NewUnaryPipe(const client::PipeTarget& target) {
  return std::make_unique<UnaryPipe>(target);
}

}  // namespace reflexd
