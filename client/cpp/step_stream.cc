#include "client/cpp/step_stream.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/shared_memory/client_end.h"

namespace reflexd::client {
namespace {

using reflex::v1::EvaluateStepResponse;

// A step need not wait for one late reply, but a slow server gets no backlog.
constexpr int kMaxUnanswered = 2;
// A further packet makes TCP notice the loss of an earlier one at once.
constexpr int kMaxUnansweredWithResends = 6;

// Both double with each failure, the first up to 160 ms and the second up to
// 8 s, which leaves a slow network the time to connect.
constexpr std::chrono::milliseconds kFirstReopenPause(5);
constexpr std::chrono::seconds kFirstStallLimit(1);
constexpr std::chrono::microseconds kBetweenLooksAtLink(200);
constexpr std::chrono::milliseconds kSilenceOfALoss(50);
constexpr std::chrono::seconds kLongestHold(5);

// Whether the status speaks of the request or the caller, not of the way there.
bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsUnimplemented(status) || absl::IsInvalidArgument(status) ||
         absl::IsResourceExhausted(status);
}

absl::Status Missed(absl::string_view cause) {
  return absl::DeadlineExceededError(
      absl::StrCat("the step missed its deadline: ", cause));
}

}  // namespace

StepStream::StepStream(std::shared_ptr<Transport> transport, CallQueue& queue,
                       Options options)
    : transport_(std::move(transport)),
      queue_(queue),
      options_(std::move(options)),
      is_local_(IsUnixAddress(transport_->options().server) &&
                transport_->options().shared_memory),
      may_resend_(!IsUnixAddress(transport_->options().server) &&
                  transport_->options().resend && !options_.may_be_held),
      no_reply_(Missed("no reply from " + transport_->options().server)),
      capacity_(shared_memory::ClientEnd::UsualCapacity(options_.rows)) {
  // So that the first step need not wait for the server's welcome.
  if (is_local_) Ready(*current_, kMaxUnanswered, Deadline::clock::now());
}

void StepStream::Begin(reflex::v1::EvaluateStepRequest& request,
                       Deadline deadline, Deadline due, Deadline now) {
  request_ = &request;
  deadline_ = deadline;
  due_ = due;
  for (Path& path : used()) path.attempts = 0;
  first_ = nullptr;
  resends_ = 0;
  began_ = now;
  resend_at_ = policy_.NextTime(now, now, due);
}

std::optional<absl::Status> StepStream::Advance(EvaluateStepResponse& reply,
                                                Deadline now) {
  next_time_ = Deadline::max();
  for (Path& path : used()) {
    if (auto end = Listen(path, reply, now))
      return Conclude(*std::move(end), now);
  }
  if (now >= deadline_) {
    return Conclude(
        last_failure_.ok() ? no_reply_ : Missed(last_failure_.message()), now);
  }
  if (!has_attempts()) {
    if (now < held_until_) return Conclude(overload_, now);
    SendFirst(now);
  }
  if (now >= resend_at_) Resend(now);
  next_time_ = std::min(next_time_, resend_at_);
  return std::nullopt;
}

void StepStream::Wait(Deadline limit) {
  limit = std::min(limit, deadline_);
  // Paths of gRPC share one queue, and shared memory is alone.
  for (Path& path : used()) {
    if (path.pipe != nullptr) return path.pipe->Wait(limit, next_time_);
  }
  std::this_thread::sleep_until(std::min(limit, next_time_));
}

void StepStream::Drop() {
  for (Path& path : used()) Drop(path);
}

void StepStream::Drop(Path& path) {
  path.pipe.reset();
  path.link.reset();
  path.has_answered = false;
  path.attempts = 0;
  path.stalled_at = Deadline::max();
}

bool StepStream::has_leftovers() {
  return std::ranges::any_of(used(), [](const Path& path) {
    return path.pipe != nullptr &&
           (path.unanswered() > 0 || !path.pipe->CanSend());
  });
}

bool StepStream::has_attempts() {
  return std::ranges::any_of(
      used(), [](const Path& path) { return path.attempts > 0; });
}

std::optional<absl::Status> StepStream::Listen(Path& path,
                                               EvaluateStepResponse& reply,
                                               Deadline now) {
  while (path.pipe != nullptr) {
    const Pipe::News news = path.pipe->Poll(reply, now);
    if (news == Pipe::News::kNone) break;
    if (news == Pipe::News::kEnded)
      return OnEnd(path, path.pipe->status(), now);
    if (news == Pipe::News::kReply) {
      if (auto end = OnReply(path, reply, now)) return end;
      continue;
    }
    declined_ = news == Pipe::News::kDeclined;
    capacity_ = std::max(capacity_, path.pipe->needed_capacity());
    Drop(path);
  }
  if (now >= path.stalled_at)
    return OnEnd(path, absl::UnavailableError("it has stopped answering"), now);
  next_time_ = std::min(next_time_, path.stalled_at);
  return std::nullopt;
}

std::optional<absl::Status> StepStream::OnReply(
    Path& path, const EvaluateStepResponse& reply, Deadline now) {
  path.stalled_at = Deadline::max();
  path.silent_since = now;
  const reflex::v1::StepError& error = reply.error();
  const absl::Status refusal = FromRefusal(error);
  if (absl::IsResourceExhausted(refusal)) policy_.NoteOverload();
  if (error.has_retry_after()) {
    const auto seconds = std::chrono::seconds(std::clamp<int64_t>(
        error.retry_after().seconds(), 0, kLongestHold.count()));
    held_until_ =
        now +
        std::min<std::chrono::nanoseconds>(
            seconds + std::chrono::nanoseconds(error.retry_after().nanos()),
            kLongestHold);
    overload_ = refusal;
  }
  // Replies come in order, so this exchange's are the last.
  if (path.unanswered() >= path.attempts) return std::nullopt;
  if (absl::IsUnavailable(refusal) || absl::IsUnauthenticated(refusal))
    return OnEnd(path, refusal, now);

  path.has_answered = true;
  path.failures = 0;
  last_failure_ = absl::OkStatus();
  current_ = &path;
  if (!may_resend_ || !refusal.ok()) return refusal;
  if (path.is_timed) policy_.NoteRoundTrip(now - path.sent_at);
  const bool helped = resends_ > 0 && (&path != first_ || path.attempts > 1);
  policy_.NoteAnswer(helped ? resends_ : 0);
  const auto is_spare = [&path](const Path& other) {
    return &other != &path && other.unanswered() == 0;
  };
  // Only a lost packet keeps one connection silent while another answers.
  const auto has_lost = [now](const Path& other) {
    return now - other.silent_since > kSilenceOfALoss;
  };
  if ((paths_in_use_ == 1 ? policy_.knows_round_trips()
                          : std::ranges::any_of(used(), has_lost)) &&
      paths_in_use_ < paths_.size() && std::ranges::none_of(used(), is_spare))
    transport_->SettledLink(paths_in_use_++);  // Connects ahead of the need.
  return refusal;
}

std::optional<absl::Status> StepStream::OnEnd(Path& path,
                                              const absl::Status& status,
                                              Deadline now) {
  const bool was_current = &path == current_;
  const bool mattered = path.attempts > 0 || was_current;
  // A call that worked may have outlived its token, so a new one decides.
  const bool refused = IsRefusal(status) && !path.has_answered;
  if (!refused || absl::IsUnauthenticated(status))
    transport_->Renew(*path.link);
  Drop(path);
  declined_ = false;  // The next server may be another.
  if (!refused || !was_current) {
    if (path.failures > 0)
      path.reopen_at = now + kFirstReopenPause * (1 << (path.failures - 1));
    path.failures = std::min(path.failures + 1, 6);
  }
  if (!mattered || has_attempts()) return std::nullopt;
  if (refused && was_current) return Explain(transport_->options(), status);
  last_failure_ =
      Explain(transport_->options(),
              absl::UnavailableError(status.ok() ? "it ended the stream"
                                                 : status.message()));
  return last_failure_;
}

bool StepStream::Ready(Path& path, int most_unanswered, Deadline now) {
  if (path.pipe == nullptr) {
    if (now < path.reopen_at) {
      next_time_ = std::min(next_time_, path.reopen_at);
      return false;
    }
    const size_t index = &path - paths_.data();
    if (path.link == nullptr) path.link = transport_->link(index);
    if (uses_shared_memory()) {
      path.pipe = NewSharedPipe(transport_->options(), *path.link, capacity_);
      next_time_ = now;  // It may have failed already.
    } else if (auto settled = transport_->SettledLink(index)) {
      path.link = std::move(settled);
      path.stalled_at = Deadline::max();
      path.pipe = options_.new_grpc_pipe(
          {queue_, *path.link, options_.routing_key, options_.owner});
    } else {
      next_time_ = std::min(next_time_, now + kBetweenLooksAtLink);
      return false;
    }
  }
  return path.unanswered() < most_unanswered && path.pipe->CanSend();
}

void StepStream::SendFirst(Deadline now) {
  if (current_->unanswered() > 0) {
    for (Path& path : used()) {
      if (path.pipe != nullptr && path.unanswered() == 0) current_ = &path;
    }
  }
  if (!Ready(*current_, kMaxUnanswered, now)) return;
  if (first_ == nullptr) first_ = current_;
  Send(*current_, now);
}

void StepStream::Resend(Deadline now) {
  resend_at_ = Deadline::max();
  if (!policy_.CanResend(resends_) || now < held_until_) return;
  resend_at_ = policy_.NextTime(now, began_, due_);
  // A free one, or else the one that has waited longest.
  const auto rank = [](const Path& path) {
    return std::pair(path.unanswered() > 0, path.sent_at);
  };
  Path* best = nullptr;
  for (Path& path : used()) {
    if (path.pipe == nullptr && best != nullptr && best->unanswered() == 0)
      continue;
    if (Ready(path, kMaxUnansweredWithResends, now) &&
        (best == nullptr || rank(path) < rank(*best)))
      best = &path;
  }
  if (best == nullptr) return;
  policy_.NoteResend();
  ++resends_;
  Send(*best, now);
}

void StepStream::Send(Path& path, Deadline now) {
  const int64_t nanos =
      std::max<int64_t>(std::chrono::nanoseconds(due_ - now).count(), 1);
  request_->mutable_timeout()->set_seconds(nanos / std::nano::den);
  request_->mutable_timeout()->set_nanos(nanos % std::nano::den);
  path.is_timed = path.unanswered() == 0;
  if (path.is_timed) path.silent_since = now;
  path.sent_at = now;
  ++path.attempts;
  path.pipe->Send(*request_);
  // A pipe that has failed by itself has no event to end a wait.
  if (path.pipe->has_failed()) next_time_ = now;
}

absl::Status StepStream::Conclude(absl::Status status, Deadline now) {
  const bool missed = absl::IsDeadlineExceeded(status) && now >= deadline_;
  for (Path& path : used()) {
    if (path.unanswered() > 0 ||
        (missed && &path == current_ && path.link != nullptr)) {
      path.stalled_at =
          std::min(path.stalled_at,
                   now + kFirstStallLimit * (1 << std::min(path.failures, 3)));
    }
  }
  deadline_ = next_time_ = resend_at_ = Deadline::max();
  return status;
}

}  // namespace reflexd::client
