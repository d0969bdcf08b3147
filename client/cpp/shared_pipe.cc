#include "client/cpp/pipe.h"
#include "proto/shared_memory/client_end.h"

namespace reflexd::client {
namespace {

using shared_memory::ClientEnd;

// Only the socket tells of a server's death, and looking takes a system call.
constexpr std::chrono::microseconds kBetweenLooksAtSocket(500);

class SharedPipe final : public Pipe {
 public:
  SharedPipe(const ClientOptions& options, const Link& link, size_t capacity)
      : end_(options.server.c_str(), link.authorization().c_str(), capacity),
        spin_(std::min(options.spin, kLongestWait)) {}

  bool CanSend() const override {
    return end_.state() == ClientEnd::State::kOpen;
  }
  bool has_failed() const override {
    return end_.state() > ClientEnd::State::kOpen;
  }

  void Send(const reflex::v1::EvaluateStepRequest& request) override {
    unanswered_ = 1;  // It replaces any before it.
    look_at_ = Deadline::max();
    const size_t bytes = request.ByteSizeLong();
    char* const message = end_.Prepare(bytes);
    if (message == nullptr) return;
    std::ignore = request.SerializeWithCachedSizesToArray(
        reinterpret_cast<uint8_t*>(message));
    end_.Send(bytes);
  }

  News Poll(reflex::v1::EvaluateStepResponse& reply, Deadline now) override {
    size_t bytes = 0;
    if (const char* message = end_.TakeReply(bytes)) {
      unanswered_ = 0;
      return reply.ParseFromArray(message, static_cast<int>(bytes))
                 ? News::kReply
                 : News::kEnded;
    }
    if (end_.state() == ClientEnd::State::kConnecting) end_.CheckSocket();
    if (unanswered_ > 0 && (look_at_ == Deadline::max() || now >= look_at_)) {
      if (now >= look_at_) end_.CheckSocket();
      look_at_ = now + kBetweenLooksAtSocket;
    }
    switch (end_.state()) {
      case ClientEnd::State::kDeclined:
        return News::kDeclined;
      case ClientEnd::State::kEnded:
        return News::kEnded;
      case ClientEnd::State::kTooSmall:
        return News::kTooSmall;
      default:
        return News::kNone;
    }
  }

  void Wait(Deadline deadline, Deadline rough_limit) override {
    const std::chrono::nanoseconds left =
        std::min(deadline, rough_limit) - Deadline::clock::now();
    if (left.count() > 0) end_.Wait(left.count(), spin_.count());
  }

  absl::Status status() const override {
    return absl::UnavailableError("nothing answers on that socket");
  }
  size_t needed_capacity() const override { return end_.needed_capacity(); }

 private:
  ClientEnd end_;
  const std::chrono::nanoseconds spin_;
  Deadline look_at_ = Deadline::max();
};

}  // namespace

std::unique_ptr<Pipe> NewSharedPipe(const ClientOptions& options,
                                    const Link& link, size_t capacity) {
  return std::make_unique<SharedPipe>(options, link, capacity);
}

}  // namespace reflexd::client
