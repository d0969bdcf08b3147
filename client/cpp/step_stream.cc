#include "client/cpp/step_stream.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace reflexd::client {
namespace {

// A step need not wait for one late reply, but a slow server gets no backlog.
constexpr int kMaxUnanswered = 2;

// Both double with each failure, the first up to 160 ms and the second up to
// 8 s, which leaves a slow network the time to connect.
constexpr std::chrono::milliseconds kFirstReopenPause(5);
constexpr std::chrono::seconds kFirstStallLimit(1);

// Whether the status speaks of the request or the caller, not of the way there.
bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsUnimplemented(status) || absl::IsInvalidArgument(status) ||
         absl::IsResourceExhausted(status);
}

}  // namespace

StepStream::StepStream(std::shared_ptr<Transport> transport,
                       std::string routing_key)
    : transport_(std::move(transport)), routing_key_(std::move(routing_key)) {}

absl::Status StepStream::Exchange(reflex::v1::EvaluateStepRequest& request,
                                  reflex::v1::EvaluateStepResponse& reply,
                                  Deadline deadline) {
  if (!wire_) {
    std::this_thread::sleep_until(std::min(reopen_at_, deadline));
    if (Deadline::clock::now() >= deadline) return Missed();
    if (link_ == nullptr) link_ = transport_->link();
    auto settled = transport_->SettledLink(std::min(deadline, stalled_at_));
    if (settled == nullptr) return OnSilence(deadline);
    link_ = std::move(settled);
    stalled_at_ = Deadline::max();
    wire_.emplace(*link_, "/reflex.v1.Inference/StreamSteps", routing_key_);
  }
  while (!broken() && (wire_->writing() || unanswered_ >= kMaxUnanswered)) {
    if (!Advance(std::min(deadline, stalled_at_))) return OnSilence(deadline);
  }
  if (!broken()) {
    const int64_t nanos =
        std::chrono::nanoseconds(deadline - Deadline::clock::now()).count();
    if (nanos <= 0) return Missed();
    request.mutable_timeout()->set_seconds(nanos / 1'000'000'000);
    request.mutable_timeout()->set_nanos(nanos % 1'000'000'000);
    wire_->StartWrite(request);
    if (++unanswered_ == 1) wire_->StartRead();
  }
  // Replies come in order, so the last is this request's.
  while (!broken() && unanswered_ > 0) {
    if (!Advance(std::min(deadline, stalled_at_))) return OnSilence(deadline);
  }
  if (broken()) return OnEnd(wire_->Finish(std::min(deadline, stalled_at_)));
  if (!wire_->Take(reply)) return OnEnd(absl::InternalError("a damaged reply"));

  const absl::Status refusal(
      static_cast<absl::StatusCode>(reply.error().code()),
      reply.error().message());
  if (absl::IsUnavailable(refusal) || absl::IsUnauthenticated(refusal)) {
    return OnEnd(refusal);
  }
  has_answered_ = true;
  failures_ = 0;
  last_failure_ = absl::OkStatus();
  return refusal;
}

void StepStream::Drop() {
  wire_.reset();
  link_.reset();
  has_answered_ = false;
  unanswered_ = 0;
  stalled_at_ = Deadline::max();
}

bool StepStream::Advance(Deadline limit) {
  const bool was_reading = wire_->reading();
  if (!wire_->Await(limit)) return false;
  if (was_reading && !wire_->reading() && !wire_->read_failed()) {
    stalled_at_ = Deadline::max();
    if (--unanswered_ > 0) wire_->StartRead();
  }
  return true;
}

absl::Status StepStream::OnSilence(Deadline deadline) {
  if (stalled_at_ <= deadline) {
    return OnEnd(absl::UnavailableError("it has stopped answering"));
  }
  stalled_at_ = std::min(
      stalled_at_, After(kFirstStallLimit * (1 << std::min(failures_, 3))));
  return Missed();
}

absl::Status StepStream::OnEnd(const absl::Status& status) {
  // A call that worked may have outlived its token, so a new one decides.
  const bool refused = IsRefusal(status) && !has_answered_;
  if (!refused || absl::IsUnauthenticated(status)) transport_->Renew(*link_);
  Drop();
  if (refused) return Explain(transport_->options(), status);

  if (failures_ > 0) {
    reopen_at_ = After(kFirstReopenPause * (1 << (failures_ - 1)));
  }
  failures_ = std::min(failures_ + 1, 6);
  last_failure_ =
      Explain(transport_->options(),
              absl::UnavailableError(status.ok() ? "it ended the stream"
                                                 : status.message()));
  return absl::UnavailableError("");
}

absl::Status StepStream::Missed() const {
  return absl::DeadlineExceededError(absl::StrCat(
      "the step missed its deadline: ",
      last_failure_.ok() ? "no reply from " + transport_->options().server
                         : std::string(last_failure_.message())));
}

}  // namespace reflexd::client
