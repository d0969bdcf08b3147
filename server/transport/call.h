#pragma once

// What a handler sees of gRPC.
//
// A call and its handler take turns. Each On... method of Handler gives the
// handler the turn. The handler hands it back with exactly one of Read, Reply
// or Finish, at once or later and from any thread. Until then both objects stay
// alive; after that the handler must not touch either.
//
// Turns are given on the call's event loop, which other robots share. A large
// request is the exception: it is parsed, and its turn given, on a background
// thread. Large replies are also serialized and freed there. So a handler need
// only say, through Receiver, when a small request will have a large reply.

#include <google/protobuf/message.h>

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "core/base/receiver.h"
#include "server/access/roles.h"
#include "server/observe/audit.h"
#include "server/observe/clock.h"

namespace reflexd {

using Message = google::protobuf::Message;

class RpcCall : public Receiver {
 public:
  // Waits for the next request.
  virtual void Read() = 0;
  // Sends `response`, which must last until the handler's next turn. If the
  // method has a single response, that ends the call. `outcome` is what the
  // metrics count for it.
  virtual void Reply(const Message& response,
                     absl::StatusCode outcome = absl::StatusCode::kOk) = 0;
  // Ends the call. `detail` joins an error's details.
  virtual void Finish(absl::Status status, const Message* detail = nullptr) = 0;

  // Counts the latest request as if it also held this many samples, and sets
  // aside the bytes that decoding them takes. RunOffLoop then always leaves the
  // loop.
  virtual absl::Status ReservePixels(size_t samples, size_t held_bytes) = 0;

  // It has the role that the method needs.
  virtual const Caller& caller() const = 0;
  virtual Author author() const = 0;
  // The value of that request header, or empty. `name` is in lower case.
  virtual absl::string_view Header(const char* name) const = 0;

  // Identifies its stream, or the connection of a single call.
  virtual uint64_t channel() const = 0;

  // When the latest request was read, before any wait for its turn.
  virtual TimePoint arrived() const = 0;
  virtual TimePoint deadline() const = 0;
  // The size on the wire of the latest request and of the latest reply to it,
  // with any pixels that have been reserved.
  virtual size_t exchange_bytes() const = 0;

  void ReplyOrFinish(const absl::Status& status, const Message& response) {
    status.ok() ? Reply(response) : Finish(status);
  }

 protected:
  ~RpcCall() = default;
};

// Serves one call.
class Handler {
 public:
  virtual ~Handler() = default;

  // Where each request is parsed to.
  virtual Message& request() = 0;

  virtual void OnRequest(RpcCall& call) = 0;
  // A streamed response has been sent.
  virtual void OnSent(RpcCall& call) { call.Read(); }
  // The client will send no more.
  virtual void OnRequestsEnd(RpcCall& call) { call.Finish(absl::OkStatus()); }
  // A request could not be parsed.
  virtual void OnBadRequest(RpcCall& call, absl::Status why) {
    call.Finish(std::move(why));
  }
  // The client is gone. This is no turn: it prompts a handler that is keeping
  // one to hand it back.
  virtual void OnCancel() {}

  // Frees what a stream of requests keeps from one to the next, which is asked
  // when that is large or memory is short. This is no turn: it comes between
  // two, on any thread, and only once the reply has been serialized.
  virtual void FreeBuffers() {
    const std::unique_ptr<Message> empty(request().New());
    empty->GetReflection()->Swap(empty.get(), &request());
  }
};

// Answers each request at once, by a function.
template <typename Context, typename Request, typename Response>
class FunctionHandler final : public Handler {
 public:
  using Function = absl::Status (*)(Context&, const Request&, Response&);
  FunctionHandler(Function function, Context& context)
      : function_(function), context_(context) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    response_.Clear();
    call.ReplyOrFinish(function_(context_, request_, response_), response_);
  }

 private:
  Function function_;
  Context& context_;
  Request request_;
  Response response_;
};

}  // namespace reflexd
