#pragma once

// The memory of uploads, downloads and imports in progress.

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// Thread-safe.
class TransferBudget {
 public:
  // A part of the budget, given back when this is destroyed.
  class Share {
   public:
    explicit Share(TransferBudget& budget) : budget_(budget) {}
    ~Share() { budget_.left_ += bytes_; }
    Share(const Share&) = delete;

    absl::Status Grow(int64_t bytes);
    int64_t bytes() const { return bytes_; }

   private:
    TransferBudget& budget_;
    int64_t bytes_ = 0;
  };

  explicit TransferBudget(int64_t bytes) : left_(bytes) {}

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
