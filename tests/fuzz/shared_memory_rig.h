#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <thread>

#include "proto/shared_memory/client_end.h"
#include "server/transport/shared_call.h"

namespace reflexd::fuzz {

// Real calls through shared memory, which move only when they are told to. It
// stands in for the door's thread. For the thread that made it.
class SharedMemoryRig final : private SharedCallLoop {
 public:
  struct Ends {
    std::unique_ptr<shared_memory::ClientEnd> client;
    std::unique_ptr<SharedCall> server;
  };

  SharedMemoryRig();
  ~SharedMemoryRig();

  // What the calls to one server have in common. It must outlive them.
  SharedCallContext ContextFor(Router& router);
  Ends Connect(const SharedCallContext& context, size_t capacity);
  // Takes ownership of `socket`.
  std::unique_ptr<SharedCall> Accept(const SharedCallContext& context,
                                     int socket);
  // Answers the call's request, if it has one.
  void Serve(SharedCall& call);

 private:
  bool IsCurrentThread() const override {
    return std::this_thread::get_id() == thread_;
  }
  bool serves_one_call() const override { return true; }
  void AfterReading(std::function<void()> task) override { task(); }
  void Resume(SharedCall& /*call*/, TimePoint /*now*/) override {
    busy_ = false;
  }

  const std::thread::id thread_ = std::this_thread::get_id();
  const int listener_;
  std::string address_;
  std::atomic<bool> busy_ = false;
  ConnectionTable connections_{{.admitted = 100}};
  CallBudgets budgets_{1 << 20};
  FairPool background_{"rig", 1};
};

}  // namespace reflexd::fuzz
