#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "server/observe/clock.h"

namespace reflexd {

// Estimates the bytes of unfinished requests that gRPC holds for a connection,
// which gRPC does not tell: what TCP has received, less what has been
// delivered.
class ArrivalMeter {
 public:
  // Each of these is thread-safe, and allows generously for framing.
  void NoteCall() { Credit(2048); }
  void NoteRequest(size_t bytes) {
    Credit(static_cast<int64_t>(bytes + bytes / 64 + 128));
  }

  // Updates the estimate, which stays 0 for a Unix socket. Only one thread may
  // call this and read the estimate.
  void Measure(int descriptor, Duration since_last);
  int64_t bytes() const { return bytes_; }

 private:
  void Credit(int64_t bytes) {
    delivered_.fetch_add(bytes, std::memory_order_relaxed);
  }

  std::atomic<int64_t> delivered_ = 0;  // Since the last measurement.
  int64_t received_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace reflexd
