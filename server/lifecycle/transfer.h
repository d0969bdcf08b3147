#pragma once

// The memory of transfers in progress, and of training.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// Bytes that callers reserve before they allocate them. Transfers, training and
// queued calls have separate budgets. Thread-safe.
class MemoryBudget {
 public:
  // A part of the budget, given back when this is destroyed.
  class Share {
   public:
    explicit Share(MemoryBudget& budget) : budget_(budget) {}
    ~Share() { Release(); }
    Share(const Share&) = delete;

    absl::Status Grow(int64_t bytes);
    void Release() { budget_.left_ += std::exchange(bytes_, 0); }
    int64_t bytes() const { return bytes_; }
    // What it could grow by now.
    int64_t room() const { return std::max<int64_t>(budget_.left_, 0); }

   private:
    MemoryBudget& budget_;
    int64_t bytes_ = 0;
  };

  explicit MemoryBudget(int64_t bytes) : left_(bytes) {}

 private:
  std::atomic<int64_t> left_;
};

// Bytes that arrive in pieces. Unlike a string it grows without copying, so it
// never holds them twice, and never stalls the thread that appends.
class GrowingBuffer {
 public:
  GrowingBuffer() = default;
  ~GrowingBuffer();
  GrowingBuffer(const GrowingBuffer&) = delete;

  absl::Status Append(absl::string_view piece);
  absl::string_view bytes() const { return {data_, size_}; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace reflexd
