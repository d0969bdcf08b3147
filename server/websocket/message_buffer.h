#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <span>
#include <tuple>

namespace reflexd {

// A message that is arriving. It grows by realloc, which moves a large block's
// pages where a string would copy and clear them, on the event loop.
class MessageBuffer {
 public:
  // Where further bytes go: at least one, unless memory has run out.
  std::span<char> Room() {
    constexpr size_t kFirstBytes = 4096;
    if (size_ == capacity_) {
      const size_t capacity = size_ + size_ / 2 + kFirstBytes;
      if (void* grown = std::realloc(bytes_.get(), capacity)) {
        std::ignore = bytes_.release();
        bytes_.reset(static_cast<char*>(grown));
        capacity_ = capacity;
      }
    }
    return {bytes_.get() + size_, capacity_ - size_};
  }
  // That much of the room has been filled.
  void Commit(size_t bytes) { size_ += bytes; }

  const char* data() const { return bytes_.get(); }
  size_t size() const { return size_; }

 private:
  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  std::unique_ptr<char, Free> bytes_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace reflexd
