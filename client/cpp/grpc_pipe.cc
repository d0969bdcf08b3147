#include "client/cpp/pipe.h"
#include "client/cpp/wire.h"

namespace reflexd::client {
namespace {

class GrpcPipe final : public Pipe {
 public:
  explicit GrpcPipe(const PipeTarget& target)
      : queue_(target.queue),
        wire_(queue_, target.link, "/reflex.v1.Inference/StreamSteps",
              target.routing_key, target.owner) {}

  bool CanSend() const override { return !wire_.writing() && !has_failed(); }
  bool has_failed() const override {
    return wire_.write_failed() || wire_.read_failed();
  }

  void Send(const reflex::v1::EvaluateStepRequest& request) override {
    wire_.StartWrite(request);
    if (++unanswered_ == 1) wire_.StartRead();
  }

  News Poll(reflex::v1::EvaluateStepResponse& reply,
            Deadline /*now*/) override {
    if (unanswered_ > 0 && !wire_.reading() && !wire_.read_failed()) {
      if (!wire_.Take(reply)) {
        status_ = absl::InternalError("a damaged reply");
        return News::kEnded;
      }
      if (--unanswered_ > 0) wire_.StartRead();
      return News::kReply;
    }
    if (!has_failed()) return News::kNone;
    const std::optional<absl::Status> status = wire_.PollStatus();
    if (!status) return News::kNone;
    status_ = *status;
    return News::kEnded;
  }

  void Wait(Deadline deadline, Deadline rough_limit) override {
    queue_.Await(deadline, rough_limit);
  }

  absl::Status status() const override { return status_; }

 private:
  CallQueue& queue_;
  Wire wire_;
  absl::Status status_;
};

}  // namespace

std::unique_ptr<Pipe> NewGrpcPipe(const PipeTarget& target) {
  return std::make_unique<GrpcPipe>(target);
}

}  // namespace reflexd::client
