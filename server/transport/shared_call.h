#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "proto/shared_memory/layout.h"
#include "server/transport/call_access.h"
#include "server/transport/call_memory.h"
#include "server/transport/connection_table.h"
#include "server/transport/fair_pool.h"

namespace reflexd {

class SharedCall;

// What the shared-memory calls of one server have in common with its others.
struct SharedCallContext {
  Route& route;  // Of StreamSteps.
  const Reloaded<Tokens>* tokens;
  size_t max_request_bytes;
  ConnectionTable& connections;
  const void* server;  // The origin of its connections.
  CallBudgets& budgets;
  FairPool& background;
};

// The thread that watches SharedCalls, as they see it.
class SharedCallLoop {
 public:
  virtual bool IsCurrentThread() const = 0;
  // Whether it has lately served only one call. Only on its thread.
  virtual bool serves_one_call() const = 0;
  // Runs `task` once each waiting request has been started. Only on its thread.
  virtual void AfterReading(std::function<void()> task) = 0;
  // The call has answered at `now`, and is the loop's again. On any thread.
  virtual void Resume(SharedCall& call, TimePoint now) = 0;

 protected:
  ~SharedCallLoop() = default;
};

// A call of StreamSteps through shared memory: see layout.h. To the method's
// handler it is a call like any other. It belongs to the loop's thread, except
// from Start until Resume, when it belongs to whoever has the handler's turn.
class SharedCall final : public RpcCall {
 public:
  // Takes ownership of `socket`.
  SharedCall(const SharedCallContext& context, SharedCallLoop& loop,
             int socket);
  ~SharedCall();

  // Reads the socket, on the loop's thread at any time: first the client's
  // hello, which it answers, and later its wakings.
  void OnReadable();
  bool is_open() const { return requests_ != nullptr; }
  // Whether it is to be destroyed as soon as it is the loop's.
  bool has_ended() const { return ended_; }
  void End() { ended_ = true; }

  // The rest is for a call that is open.
  bool HasRequest() const;
  void Start(TimePoint now);
  // While this is set, the client makes the socket readable with each request.
  void set_sleeping(bool sleeping);
  bool client_shares_cpu() const { return requests_->WriterSharesThisCpu(); }

  void Read() override {}
  void Reply(const Message& response, absl::StatusCode outcome) override;
  void Finish(absl::Status status, const Message* detail) override;
  absl::Status ReserveReply(size_t bytes) override;
  absl::Status ReservePixels(size_t samples, size_t held_bytes) override;
  void RunOffLoop(std::function<void()> task) override;
  void AfterReading(std::function<void()> task) override;
  bool serves_one_client() const override;
  bool cancelled() const override { return ended_; }
  const Caller& caller() const override { return access_.caller(); }
  Author author() const override;
  absl::string_view Header(const char* name) const override;
  uint64_t channel() const override { return channel_; }
  TimePoint arrived() const override { return arrived_; }
  TimePoint deadline() const override { return kNever; }
  size_t exchange_bytes() const override {
    return label_.bytes + pixel_bytes_ + reply_bytes_;
  }

 private:
  // Returns whether the hello is complete.
  bool ReadHello();
  absl::Status Open();
  absl::Status Authorize();
  void CopyAndHandle();
  void Publish(uint32_t bytes, std::optional<absl::StatusCode> outcome);

  const SharedCallContext& context_;
  SharedCallLoop& loop_;
  const int socket_;
  const uint64_t channel_ = NewChannelId();
  std::atomic<bool> ended_ = false;

  std::string hello_;  // With the authorization that follows it.
  CallAccess access_;
  std::string client_;  // Whose shares the call uses.
  ConnectionPtr connection_;
  CallMemory memory_{context_.budgets, client_};
  std::unique_ptr<Handler> handler_;

  uint32_t capacity_ = 0;
  shared_memory::Mailbox* requests_ = nullptr;
  shared_memory::Mailbox* replies_ = nullptr;

  // Of the latest request.
  shared_memory::Label label_;
  std::string copy_;
  TimePoint arrived_;
  size_t pixel_bytes_ = 0;
  size_t reply_bytes_ = 0;
  size_t room_needed_ = 0;
};

}  // namespace reflexd
