#include "client/load/worker.h"

#include <sys/prctl.h>

#include <optional>
#include <thread>

#include "client/cpp/episodes.h"
#include "client/cpp/step_stream.h"
#include "client/load/unary_pipe.h"

namespace reflexd {

using Clock = LoadSchedule::Clock;
using reflex::v1::EvaluateStepRequest;

struct LoadWorker::Stream {
  Stream(int index, std::shared_ptr<client::Transport> transport,
         EvaluateStepRequest first, LoadWorker& worker)
      : index(index),
        request(std::move(first)),
        episodes(request.sessions_size()),
        steps(std::move(transport), worker.queue_,
              {.routing_key = request.sessions(0),
               .rows = static_cast<size_t>(request.sessions_size()),
               .owner = this,
               .new_grpc_pipe = worker.options_.unary ? NewUnaryPipe
                                                      : client::NewGrpcPipe}) {}

  const int index;
  EvaluateStepRequest request;
  reflex::v1::EvaluateStepResponse reply;
  client::Episodes episodes;
  client::StepStream steps;

  Time first_tick;
  Time due;  // When the latest message was to be sent.
  // When the latest reply came, or when the hold that it asked for ends.
  Time idle_since;
  bool has_sent = false;  // Flat out, even the shortest run sends one message.
  bool awaiting_reply = false;
  bool ended = false;
};

LoadWorker::LoadWorker(const LoadOptions& options) : options_(options) {}
LoadWorker::~LoadWorker() = default;

void LoadWorker::AddStream(int index,
                           std::shared_ptr<client::Transport> transport,
                           EvaluateStepRequest request) {
  streams_.push_back(std::make_unique<Stream>(index, std::move(transport),
                                              std::move(request), *this));
  ++live_streams_;
}

void LoadWorker::Run(const LoadSchedule& schedule) {
  prctl(PR_SET_TIMERSLACK, 1);  // The default delays each wake-up by 50 µs.
  schedule_ = schedule;
  sweep_at_ = schedule_.start;
  for (const auto& stream : streams_) {
    stream->first_tick =
        schedule_.start + schedule_.period / options_.streams * stream->index;
    if (schedule_.paced())
      tally_.ticks += schedule_.MeasuredTicks(stream->first_tick);
  }
  if (streams_.front()->steps.uses_shared_memory()) return PollStreams();
  std::jthread pacer;
  if (schedule_.paced()) pacer = std::jthread([this] { Pace(); });
  HandleEvents(schedule_.paced());
}

void LoadWorker::AddTo(LoadReport& report) const {
  report.messages += tally_.messages;
  report.reply_bytes += tally_.reply_bytes;
  report.shared_memory_streams += tally_.shared_memory_streams;
  report.latency.Merge(tally_.latency);
  report.refusal_latency.Merge(tally_.refusal_latency);
  report.ticks += tally_.ticks;
  report.missed_deadlines += tally_.ticks - on_time_;
  report.send_lag.Merge(tally_.send_lag);
  for (const auto& [code, errors] : tally_.errors) {
    LoadErrors& total = report.errors[code];
    if (total.count == 0) total.first_message = errors.first_message;
    total.count += errors.count;
  }
}

void LoadWorker::PollStreams() {
  const std::lock_guard lock(mutex_);
  while (true) {
    const Time now = Clock::now();
    const Time next = Tend(now);
    bool progressed = false;
    bool has_grpc = false;
    Stream* oldest = nullptr;
    for (const auto& stream : streams_) {
      if (stream->awaiting_reply) progressed |= Advance(*stream, now);
      if (!stream->awaiting_reply) continue;
      has_grpc |= !stream->steps.uses_shared_memory();
      if (oldest == nullptr || stream->due < oldest->due) oldest = stream.get();
    }
    if (live_streams_ == 0) return;
    if (has_grpc) queue_.Drain();
    if (progressed) continue;
    // Replies come in about the order of their requests.
    constexpr std::chrono::milliseconds kLongestWaitForOne(1);
    oldest != nullptr
        ? oldest->steps.Wait(std::min(next, now + kLongestWaitForOne))
        : std::this_thread::sleep_until(next);
  }
}

void LoadWorker::HandleEvents(bool has_pacer) {
  std::unique_lock lock(mutex_);
  while (true) {
    // With a pacer, only to notice that it has ended the last stream.
    const Time now = Clock::now();
    const Time limit =
        has_pacer ? now + std::chrono::milliseconds(50) : Tend(now);
    if (live_streams_ == 0) return;
    lock.unlock();
    const auto event = queue_.Next(limit);
    lock.lock();
    if (!event) continue;
    if (auto* stream = static_cast<Stream*>(queue_.Apply(*event));
        stream != nullptr && stream->awaiting_reply)
      Advance(*stream, Clock::now());
  }
}

void LoadWorker::Pace() {
  std::unique_lock lock(mutex_);
  while (true) {
    const Time next = Tend(Clock::now());
    if (live_streams_ == 0) return;
    pacer_.wait_until(lock, next);
  }
}

LoadWorker::Time LoadWorker::next_tick() const {
  if (!schedule_.paced()) return Time::max();
  const int64_t count = std::ssize(streams_);
  const Time due = streams_[ticks_done_ % count]->first_tick +
                   ticks_done_ / count * schedule_.period;
  return due < schedule_.end ? due : Time::max();
}

LoadWorker::Time LoadWorker::Tend(Time now) {
  if (now >= sweep_at_) Sweep(now);
  // A generator that has fallen behind must still read the replies.
  constexpr int kMostTicksAtOnce = 16;
  for (int sent = 0; sent < kMostTicksAtOnce && next_tick() <= now;) {
    const Time due = next_tick();
    Stream& stream = *streams_[ticks_done_++ % streams_.size()];
    if (stream.ended || stream.awaiting_reply || due < stream.idle_since)
      continue;
    now = Clock::now();
    if (schedule_.Measures(due)) tally_.send_lag.Record(now - due);
    Send(stream, due, now);
    ++sent;
  }
  return std::min(sweep_at_, next_tick());
}

void LoadWorker::Sweep(Time now) {
  const bool sending = now < schedule_.give_up &&
                       (now < schedule_.end || next_tick() != Time::max());
  constexpr std::chrono::milliseconds kBetweenSweeps(1);
  sweep_at_ =
      !sending ? Time::max() : std::max(schedule_.end, now + kBetweenSweeps);
  for (const auto& stream : streams_) {
    if (stream->awaiting_reply) {
      const Time next = stream->steps.next_time();
      next <= now ? void(Advance(*stream, now)) : SweepAt(next);
    } else if (!sending && (schedule_.paced() || stream->has_sent)) {
      End(*stream);
    } else if (!stream->ended && !schedule_.paced()) {
      stream->idle_since <= now ? Send(*stream, now, now)
                                : SweepAt(stream->idle_since);
    }
  }
  // A sweep looks at every stream, so sweeps must not come too often.
  if (streams_.size() > 1)
    sweep_at_ = std::max(sweep_at_, now + kBetweenSweeps);
}

void LoadWorker::SweepAt(Time time) {
  if (time >= sweep_at_) return;
  sweep_at_ = time;
  pacer_.notify_one();
}

void LoadWorker::Send(Stream& stream, Time due, Time now) {
  Start(stream, due, now);
  Advance(stream, now);
}

void LoadWorker::Start(Stream& stream, Time due, Time now) {
  stream.due = due;
  stream.has_sent = stream.awaiting_reply = true;
  stream.episodes.Begin();
  Begin(stream, now);
}

void LoadWorker::Begin(Stream& stream, Time now) {
  stream.episodes.WriteTo(stream.request);
  // It waits for a late reply, so as to measure it.
  stream.steps.Begin(stream.request, schedule_.give_up,
                     schedule_.paced() && options_.send_deadline
                         ? now + schedule_.deadline
                         : schedule_.give_up,
                     now);
}

bool LoadWorker::Advance(Stream& stream, Time now) {
  bool ended_one = false;
  while (stream.awaiting_reply) {
    const std::optional<absl::Status> status =
        stream.steps.Advance(stream.reply, now);
    if (!status) {
      SweepAt(stream.steps.next_time());
      break;
    }
    ended_one = true;
    now = Clock::now();
    // A step that is sent again may reach a replica that lacks the session.
    if (const auto& error = stream.reply.error();
        status->raw_code() == error.code() && error.has_row() &&
        error.row() < static_cast<uint32_t>(stream.request.sessions_size()) &&
        stream.episodes.OnRefusal(error)) {
      stream.episodes.OnNewStream();
      stream.reply.Clear();
      Begin(stream, now);
      continue;
    }
    OnEnd(stream, *status, now);
  }
  return ended_one;
}

void LoadWorker::OnEnd(Stream& stream, const absl::Status& status, Time now) {
  stream.awaiting_reply = false;
  stream.idle_since = std::max(now, stream.steps.held_until());
  const bool is_refusal = !status.ok() && !absl::IsUnavailable(status) &&
                          status.raw_code() == stream.reply.error().code();
  if (status.ok()) {
    stream.episodes.Commit(stream.request, stream.reply);
    RecordWait(stream, now);
    if (schedule_.Measures(schedule_.paced() ? stream.due : now)) {
      ++tally_.messages;
      if (options_.count_bytes)
        tally_.reply_bytes += static_cast<int64_t>(stream.reply.ByteSizeLong());
      if (schedule_.paced() && now - stream.due <= schedule_.deadline)
        ++on_time_;
    }
  } else {
    stream.episodes.Abandon();
    LoadErrors& errors = tally_.errors[status.code()];
    if (errors.count++ == 0)
      errors.first_message = std::string(status.message());
    if (is_refusal && schedule_.Measures(stream.due))
      tally_.refusal_latency.Record(now - stream.due);
    if (!is_refusal && absl::IsDeadlineExceeded(status))
      RecordWait(stream, now);
    stream.reply.Clear();
  }
  if ((!status.ok() && !is_refusal) ||
      (now >= schedule_.end && next_tick() == Time::max()))
    return End(stream);
  if (schedule_.paced()) return;
  if (stream.idle_since > now) return SweepAt(stream.idle_since);
  Start(stream, now, now);
}

void LoadWorker::End(Stream& stream) {
  if (std::exchange(stream.ended, true)) return;
  if (stream.steps.uses_shared_memory()) ++tally_.shared_memory_streams;
  stream.steps.Drop();
  if (--live_streams_ == 0) pacer_.notify_one();
}

void LoadWorker::RecordWait(const Stream& stream, Time now) {
  if (!schedule_.paced()) {
    if (now >= schedule_.measured_from) tally_.latency.Record(now - stream.due);
    return;
  }
  for (Time due = stream.due; due < std::min(now, schedule_.end);
       due += schedule_.period) {
    if (schedule_.Measures(due)) tally_.latency.Record(now - due);
  }
}

}  // namespace reflexd
