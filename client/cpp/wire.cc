#include "client/cpp/wire.h"

#include <google/protobuf/message.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <utility>

namespace reflexd::client {
namespace {

using Codec = grpc::SerializationTraits<google::protobuf::Message>;

}  // namespace

struct Wire::State : CallState {
  std::string method;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
  grpc::ByteBuffer reply;
  grpc::Status status;
  bool asked_for_status = false;
  Operation write, read, finish;
};

Wire::Wire(CallQueue& queue, const Link& link, const std::string& method,
           const std::string& routing_key, void* owner)
    : queue_(queue), state_(std::make_unique<State>()) {
  state_->method = method;
  state_->owner = owner;
  link.AddHeaders(routing_key, state_->context);
  // Corked, the start has no event of its own.
  state_->context.set_initial_metadata_corked(true);
  state_->stream =
      grpc::GenericStub(link.channel())
          .PrepareCall(&state_->context, state_->method, queue.get());
  state_->stream->StartCall(nullptr);
}

Wire::~Wire() { queue_.Abandon(std::move(state_)); }

void Wire::StartWrite(const google::protobuf::Message& request) {
  grpc::ByteBuffer bytes;
  bool own_bytes = false;
  if (request.ByteSizeLong() > INT32_MAX ||
      !Codec::Serialize(request, &bytes, &own_bytes).ok()) {
    state_->status = {grpc::RESOURCE_EXHAUSTED,
                      "the request is over 2 GiB; send it in parts"};
    state_->write.failed = state_->read.failed = true;
    state_->asked_for_status = true;
    return;
  }
  state_->stream->Write(bytes, state_->write.Begin(*state_));
}

void Wire::StartClose() {
  state_->stream->WritesDone(state_->write.Begin(*state_));
}

void Wire::StartRead() {
  if (read_failed()) return;
  state_->stream->Read(&state_->reply, state_->read.Begin(*state_));
}

bool Wire::writing() const { return state_->write.pending; }
bool Wire::reading() const { return state_->read.pending; }
bool Wire::write_failed() const { return state_->write.failed; }
bool Wire::read_failed() const { return state_->read.failed; }

bool Wire::Take(google::protobuf::Message& reply) {
  return Codec::Deserialize(&state_->reply, &reply).ok();
}

std::optional<absl::Status> Wire::PollStatus() {
  if (!std::exchange(state_->asked_for_status, true))
    state_->stream->Finish(&state_->status, state_->finish.Begin(*state_));
  if (state_->finish.pending) return std::nullopt;
  return FromGrpc(state_->status);
}

absl::Status Wire::Finish(Deadline deadline) {
  while (true) {
    if (const std::optional<absl::Status> status = PollStatus()) return *status;
    if (!queue_.Await(deadline)) return absl::DeadlineExceededError("no reply");
  }
}

}  // namespace reflexd::client
