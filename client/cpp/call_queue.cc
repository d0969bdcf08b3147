#include "client/cpp/call_queue.h"

#include <thread>

namespace reflexd::client {
namespace {

// gRPC's waits run over by up to this much, so the last stretch is polled.
constexpr std::chrono::milliseconds kTimerSlack(2);
constexpr std::chrono::microseconds kPollPause(20);

}  // namespace

std::optional<CallQueue::Event> CallQueue::State::Next(gpr_timespec limit) {
  void* tag = nullptr;
  bool ok = false;
  if (queue.AsyncNext(&tag, &ok, limit) != grpc::CompletionQueue::GOT_EVENT)
    return std::nullopt;
  return Event{static_cast<CallState::Operation*>(tag), ok};
}

void* CallQueue::State::Apply(const Event& event) {
  CallState* const call = event.operation->call;
  event.operation->pending = false;
  event.operation->failed = !event.ok;
  --call->pending;
  if (!call->abandoned) return call->owner;
  if (call->pending == 0) {
    delete call;
    --abandoned_calls;
  }
  return nullptr;
}

CallQueue::CallQueue() : state_(std::make_unique<State>()) {}

CallQueue::~CallQueue() {
  if (state_->abandoned_calls > 0) Drain();
  if (state_->abandoned_calls == 0) return;
  // Cancelling does not end a write that is stuck in a full socket.
  std::thread([state = std::move(state_)] {
    while (state->abandoned_calls > 0)
      state->Apply(*state->Next(gpr_inf_future(GPR_CLOCK_MONOTONIC)));
  }).detach();
}

std::optional<CallQueue::Event> CallQueue::Next(Deadline limit) {
  const Deadline now = Deadline::clock::now();
  if (limit <= now) return state_->Next(gpr_inf_past(GPR_CLOCK_MONOTONIC));
  const std::chrono::nanoseconds left = std::min(limit - now, kLongestWait);
  return state_->Next(
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                   gpr_time_from_nanos(left.count(), GPR_TIMESPAN)));
}

bool CallQueue::Await(Deadline deadline, Deadline rough_limit) {
  while (true) {
    if (const auto event =
            Next(std::min(deadline - kTimerSlack, rough_limit))) {
      Apply(*event);
      return true;
    }
    const Deadline now = Deadline::clock::now();
    if (now >= std::min(deadline, rough_limit)) return false;
    if (now >= deadline - kTimerSlack) std::this_thread::sleep_for(kPollPause);
  }
}

void CallQueue::Drain() {
  while (const auto event = Next(Deadline::min())) Apply(*event);
}

void CallQueue::Abandon(std::unique_ptr<CallState> call) {
  call->context.TryCancel();
  if (call->pending == 0) return;
  call.release()->abandoned = true;
  ++state_->abandoned_calls;
}

}  // namespace reflexd::client
