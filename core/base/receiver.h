#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <utility>

#include "absl/status/status.h"

namespace reflexd {

// Work on a larger message would hold up an event loop for over about 100 us.
inline constexpr size_t kLargeMessageBytes = size_t{128} * 1024;

// The event loop that a request arrived on, and that will send its reply. Only
// whoever is working on the request may call it.
class Receiver {
 public:
  // Runs `task` on the loop once it has read what else has already arrived, or
  // enough of that. It waits for nothing.
  virtual void AfterReading(std::function<void()> task) = 0;

  // Sets memory aside for a reply of about `bytes`, until the client has taken
  // it. Fails if the caller's unsent replies already fill their share. A small
  // reply costs nothing. Call it before changing anything: a reply that finds
  // no room later is dropped, with the work that has been done.
  virtual absl::Status ReserveReply(size_t bytes) = 0;
  // Runs `task`, which works on about `bytes` of data: at once, unless that
  // would hold up the event loop, and then on a background thread.
  template <typename Task>
  void RunSized(size_t bytes, Task task) {
    bytes > kLargeMessageBytes ? RunOffLoop(std::move(task)) : task();
  }
  // Runs `task` on a background thread, or at once if this is not the loop's.
  virtual void RunOffLoop(std::function<void()> task) = 0;

  // Whether the loop has had no other client lately, whom long work would
  // delay.
  virtual bool serves_one_client() const { return false; }

  // How long the request waited for its turn because the transport was behind.
  // It is zero unless many others were waiting too.
  virtual std::chrono::steady_clock::duration waited() const { return {}; }

  // Whether the client has gone.
  virtual bool cancelled() const = 0;

 protected:
  ~Receiver() = default;
};

}  // namespace reflexd
