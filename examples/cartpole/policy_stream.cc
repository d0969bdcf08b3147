#include "examples/cartpole/policy_stream.h"

#include "client/cpp/channel.h"

namespace cartpole {
namespace {

constexpr auto kReplyLimit = std::chrono::seconds(5);

}  // namespace

PolicyStream::PolicyStream(const std::shared_ptr<grpc::Channel>& channel,
                           const std::string& model, const std::string& session)
    : stub_(channel) {
  request_.set_model(model);
  request_.add_sessions(session);
  request_.add_steps(0);
  request_.add_resets(false);
  request_.add_inputs();
  // Corked, the call starts with its first write.
  context_.set_initial_metadata_corked(true);
  stream_ = stub_.AsyncStreamSteps(&context_, &queue_, nullptr);
}

PolicyStream::~PolicyStream() { context_.TryCancel(); }

absl::StatusOr<absl::Span<const float>> PolicyStream::Step(
    absl::Span<const float> observation, bool reset) {
  request_.mutable_inputs(0)->mutable_values()->Assign(observation.begin(),
                                                       observation.end());
  request_.set_resets(0, reset);
  stream_->Write(request_, this);
  bool answered = Await();
  if (answered) {
    stream_->Read(&response_, this);
    answered = Await();
  }
  if (!answered) return absl::UnavailableError("the server stopped answering");
  if (response_.has_error()) {
    return absl::Status(static_cast<absl::StatusCode>(response_.error().code()),
                        response_.error().message());
  }
  request_.set_steps(0, request_.steps(0) + 1);
  return absl::MakeConstSpan(response_.outputs(0).values());
}

bool PolicyStream::Await() {
  void* tag = nullptr;
  bool ok = false;
  if (queue_.AsyncNext(&tag, &ok, reflexd::client::DeadlineIn(kReplyLimit)) ==
      grpc::CompletionQueue::GOT_EVENT) {
    return ok;
  }
  context_.TryCancel();
  queue_.Next(&tag, &ok);
  return false;
}

}  // namespace cartpole
