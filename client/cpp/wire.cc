#include "client/cpp/wire.h"

#include <google/protobuf/message.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <thread>

namespace reflexd::client {
namespace {

using Codec = grpc::SerializationTraits<google::protobuf::Message>;

// gRPC's waits run over by up to this much, so the last stretch is polled.
constexpr std::chrono::milliseconds kTimerSlack(2);
constexpr std::chrono::microseconds kPollPause(20);

}  // namespace

// All that a pending operation refers to.
struct Wire::State {
  struct Operation {
    bool pending = false;
    bool failed = false;

    void* Begin() {
      pending = true;
      return this;
    }
  };

  bool busy() const { return write.pending || read.pending || finish.pending; }

  bool Next(gpr_timespec limit) {
    void* tag = nullptr;
    bool ok = false;
    if (queue.AsyncNext(&tag, &ok, limit) != grpc::CompletionQueue::GOT_EVENT) {
      return false;
    }
    *static_cast<Operation*>(tag) = {.failed = !ok};
    return true;
  }
  bool Poll() { return Next(gpr_inf_past(GPR_CLOCK_MONOTONIC)); }

  const std::string method;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer reply;
  grpc::Status status;
  Operation write, read, finish;
};

Wire::Wire(const Link& link, const std::string& method,
           const std::string& routing_key)
    : state_(new State{method}) {
  link.AddHeaders(routing_key, state_->context);
  // Corked, the start has no event of its own.
  state_->context.set_initial_metadata_corked(true);
  state_->stream =
      grpc::GenericStub(link.channel())
          .PrepareCall(&state_->context, state_->method, &state_->queue);
  state_->stream->StartCall(nullptr);
}

Wire::~Wire() {
  state_->context.TryCancel();
  while (state_->busy() && state_->Poll()) {
  }
  if (!state_->busy()) return;
  // Cancelling does not end a write that is stuck in a full socket.
  std::thread([state = std::move(state_)] {
    while (state->busy()) state->Next(gpr_inf_future(GPR_CLOCK_MONOTONIC));
  }).detach();
}

void Wire::StartWrite(const google::protobuf::Message& request) {
  grpc::ByteBuffer bytes;
  bool own_bytes = false;
  if (request.ByteSizeLong() > INT32_MAX ||
      !Codec::Serialize(request, &bytes, &own_bytes).ok()) {
    state_->status = {grpc::RESOURCE_EXHAUSTED,
                      "the request is over 2 GiB; send it in parts"};
    state_->write.failed = state_->read.failed = true;
    return;
  }
  state_->stream->Write(bytes, state_->write.Begin());
}

void Wire::StartClose() { state_->stream->WritesDone(state_->write.Begin()); }

void Wire::StartRead() {
  if (read_failed()) return;
  state_->stream->Read(&state_->reply, state_->read.Begin());
}

bool Wire::Await(Deadline deadline) {
  while (true) {
    const std::chrono::nanoseconds left = deadline - Deadline::clock::now();
    if (left > kTimerSlack) {
      const gpr_timespec wait =
          gpr_time_from_nanos((left - kTimerSlack).count(), GPR_TIMESPAN);
      if (state_->Next(gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), wait))) {
        return true;
      }
    } else {
      if (state_->Poll()) return true;
      if (left.count() <= 0) return false;
      std::this_thread::sleep_for(kPollPause);
    }
  }
}

bool Wire::writing() const { return state_->write.pending; }
bool Wire::reading() const { return state_->read.pending; }
bool Wire::write_failed() const { return state_->write.failed; }
bool Wire::read_failed() const { return state_->read.failed; }

bool Wire::Take(google::protobuf::Message& reply) {
  return Codec::Deserialize(&state_->reply, &reply).ok();
}

absl::Status Wire::Finish(Deadline deadline) {
  if (state_->status.ok()) {
    state_->stream->Finish(&state_->status, state_->finish.Begin());
  }
  while (state_->finish.pending) {
    if (!Await(deadline)) return absl::DeadlineExceededError("no reply");
  }
  return FromGrpc(state_->status);
}

}  // namespace reflexd::client
