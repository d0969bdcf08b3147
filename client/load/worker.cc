#include "client/load/worker.h"

#include <sys/prctl.h>

#include <optional>
#include <thread>

namespace reflexd {

using Clock = LoadSchedule::Clock;
using reflex::v1::EvaluateStepRequest;
using reflex::v1::EvaluateStepResponse;

struct LoadWorker::Tag {
  enum Kind { kWritten, kReplied, kFinished };
  Stream* stream;
  Kind kind;
};

struct LoadWorker::Stream {
  grpc::ClientContext& NewContext() {
    link->AddHeaders(request.sessions(0), context.emplace());
    return *context;
  }

  int index = 0;
  const client::Link* link = nullptr;
  reflex::v1::Inference::Stub* stub = nullptr;
  EvaluateStepRequest request;
  EvaluateStepResponse response;
  grpc::Status status;

  // Both kinds of call live in the context's memory, so it is declared first.
  std::optional<grpc::ClientContext> context;
  std::unique_ptr<
      grpc::ClientAsyncReaderWriter<EvaluateStepRequest, EvaluateStepResponse>>
      duplex;
  std::unique_ptr<grpc::ClientAsyncResponseReader<EvaluateStepResponse>> unary;
  Tag written{this, Tag::kWritten};
  Tag replied{this, Tag::kReplied};
  Tag finished{this, Tag::kFinished};

  Time first_tick;
  Time due;         // When the latest message was to be sent.
  Time idle_since;  // When the latest reply came, or its `retry_after` ends.
  int pending = 0;  // Operations that the queue has yet to return.
  bool awaiting_reply = false;
  bool broken = false;
  bool ended = false;
};

LoadWorker::LoadWorker(const LoadOptions& options) : options_(options) {}
LoadWorker::~LoadWorker() = default;

void LoadWorker::AddStream(int index, const client::Link& link,
                           reflex::v1::Inference::Stub& stub,
                           EvaluateStepRequest request) {
  Stream& stream = *streams_.emplace_back(std::make_unique<Stream>());
  stream.index = index;
  stream.link = &link;
  stream.stub = &stub;
  stream.request = std::move(request);
  ++live_streams_;
}

void LoadWorker::Run(const LoadSchedule& schedule) {
  schedule_ = schedule;
  if (!schedule_.paced()) {
    for (const auto& stream : streams_) Send(*stream, Clock::now());
    HandleEvents();
    return;
  }
  for (const auto& stream : streams_) {
    stream->first_tick =
        schedule_.start + schedule_.period / options_.streams * stream->index;
    tally_.ticks += schedule_.MeasuredTicks(stream->first_tick);
    if (options_.send_deadline) {
      auto& timeout = *stream->request.mutable_timeout();
      timeout.set_seconds(schedule_.deadline.count() / std::nano::den);
      timeout.set_nanos(
          static_cast<int32_t>(schedule_.deadline.count() % std::nano::den));
    }
  }
  const std::jthread pacer([this] { Pace(); });
  HandleEvents();
}

void LoadWorker::AddTo(LoadReport& report) const {
  report.messages += tally_.messages;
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

void LoadWorker::Pace() {
  prctl(PR_SET_TIMERSLACK, 1);  // The default delays each wake-up by 50 µs.
  for (int64_t tick = 0; true; ++tick) {
    for (const auto& stream : streams_) {
      const Time due = stream->first_tick + tick * schedule_.period;
      std::unique_lock lock(mutex_);
      const bool no_streams =
          all_ended_.wait_until(lock, std::min(due, schedule_.end),
                                [this] { return live_streams_ == 0; });
      const Time now = Clock::now();
      if (no_streams || due >= schedule_.end || now >= schedule_.give_up) {
        sending_ = false;
        for (const auto& idle : streams_) {
          if (!idle->ended && idle->pending == 0) End(*idle);
        }
        return;
      }
      if (stream->ended || stream->pending > 0 || due < stream->idle_since) {
        continue;
      }
      if (schedule_.Measures(due)) tally_.send_lag.Record(now - due);
      Send(*stream, due);
    }
  }
}

void LoadWorker::HandleEvents() {
  gpr_timespec limit = gpr_time_add(
      gpr_now(GPR_CLOCK_MONOTONIC),
      gpr_time_from_nanos((schedule_.give_up - Clock::now()).count(),
                          GPR_TIMESPAN));
  while (true) {
    void* tag = nullptr;
    bool ok = false;
    const auto result = queue_.AsyncNext(&tag, &ok, limit);
    if (result == grpc::CompletionQueue::SHUTDOWN) return;
    const std::lock_guard lock(mutex_);
    if (result == grpc::CompletionQueue::GOT_EVENT) {
      OnEvent(*static_cast<Tag*>(tag), ok);
    } else {
      CancelAll();
      limit = gpr_inf_future(GPR_CLOCK_MONOTONIC);
    }
  }
}

void LoadWorker::Send(Stream& stream, Time due) {
  stream.due = due;
  stream.awaiting_reply = true;
  if (options_.unary) {
    stream.unary.reset();
    stream.unary = stream.stub->AsyncEvaluateStep(&stream.NewContext(),
                                                  stream.request, &queue_);
    stream.unary->Finish(&stream.response, &stream.status, &stream.replied);
    stream.pending = 1;
    return;
  }
  if (stream.duplex == nullptr) {
    // Corked, the call starts with its first write and has no event of its own.
    stream.NewContext().set_initial_metadata_corked(true);
    stream.duplex =
        stream.stub->AsyncStreamSteps(&*stream.context, &queue_, nullptr);
  }
  stream.duplex->Write(stream.request, &stream.written);
  stream.duplex->Read(&stream.response, &stream.replied);
  stream.pending = 2;
}

void LoadWorker::OnEvent(const Tag& tag, bool ok) {
  Stream& stream = *tag.stream;
  const Time now = Clock::now();
  --stream.pending;
  if (!ok) stream.broken = true;
  if (tag.kind == Tag::kReplied && ok && stream.awaiting_reply) {
    OnReply(stream, now);
  }
  if (tag.kind == Tag::kFinished && stream.awaiting_reply) {
    if (stream.status.ok()) {
      RecordError(grpc::UNAVAILABLE, "the server ended the stream");
    } else {
      RecordError(stream.status.error_code(), stream.status.error_message());
    }
  }
  if (stream.pending == 0) Continue(stream, now);
}

void LoadWorker::OnReply(Stream& stream, Time now) {
  stream.awaiting_reply = false;
  stream.idle_since = now;
  // After an error the same step is sent again, which is right whether or not
  // it ran.
  if (!stream.status.ok()) {
    RecordError(stream.status.error_code(), stream.status.error_message());
    stream.broken = stream.status.error_code() == grpc::UNAVAILABLE;
    return;
  }
  if (stream.response.has_error()) {
    const auto& hold = stream.response.error().retry_after();
    stream.idle_since += std::chrono::seconds(hold.seconds()) +
                         std::chrono::nanoseconds(hold.nanos());
    if (schedule_.Measures(stream.due))
      tally_.refusal_latency.Record(now - stream.due);
    RecordError(stream.response.error().code(),
                stream.response.error().message());
    return;
  }
  for (uint64_t& step : *stream.request.mutable_steps()) ++step;
  RecordWait(stream, now);
  if (schedule_.Measures(schedule_.paced() ? stream.due : now)) {
    ++tally_.messages;
    if (schedule_.paced() && now - stream.due <= schedule_.deadline) ++on_time_;
  }
}

// Decides what a stream does once nothing of it is in flight.
void LoadWorker::Continue(Stream& stream, Time now) {
  if (stream.ended) {
    CountEnded();
  } else if (stream.broken || !sending_) {
    End(stream);
  } else if (!schedule_.paced()) {
    now < schedule_.end ? Send(stream, now) : End(stream);
  }
}

void LoadWorker::End(Stream& stream) {
  stream.ended = true;
  if (stream.duplex == nullptr) {
    CountEnded();
    return;
  }
  if (!stream.broken) {
    stream.duplex->WritesDone(&stream.written);
    ++stream.pending;
  }
  stream.duplex->Finish(&stream.status, &stream.finished);
  ++stream.pending;
}

void LoadWorker::CountEnded() {
  if (--live_streams_ > 0) return;
  queue_.Shutdown();
  all_ended_.notify_all();
}

void LoadWorker::CancelAll() {
  sending_ = false;
  const Time now = Clock::now();
  for (const auto& stream : streams_) {
    if (stream->awaiting_reply && stream->pending > 0) {
      stream->awaiting_reply = false;
      RecordWait(*stream, now);
      RecordError(grpc::DEADLINE_EXCEEDED,
                  "the server had not replied when the run ended");
    }
    if (stream->context.has_value()) stream->context->TryCancel();
  }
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

void LoadWorker::RecordError(int code, const std::string& message) {
  const bool known = code > grpc::OK && code <= grpc::UNAUTHENTICATED;
  LoadErrors& errors =
      tally_
          .errors[static_cast<absl::StatusCode>(known ? code : grpc::UNKNOWN)];
  if (errors.count++ == 0) errors.first_message = message;
}

}  // namespace reflexd
