#pragma once

#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/cuda/device.h"

namespace reflexd::cuda {

// Device memory that grows on demand, without keeping its contents. Work that
// was enqueued or captured earlier may still use an older block, so those stay
// until Trim. Not thread-safe.
class Scratch {
 public:
  Scratch(Device& device, ByteCount& held) : device_(device), held_(held) {}

  // Allocates only to grow, which a capture does not allow.
  absl::StatusOr<Workspace> Reserve(int64_t bytes) {
    if (bytes == 0) return Workspace();
    if (bytes > bytes_) {
      ASSIGN_OR_RETURN(Memory block, device_.Allocate(bytes, held_));
      blocks_.push_back(std::move(block));
      bytes_ = bytes;
    }
    return Workspace{blocks_.back().get(), bytes};
  }

  bool has_older() const { return blocks_.size() > 1; }
  void Trim() {
    if (has_older()) blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  }

 private:
  Device& device_;
  ByteCount& held_;
  std::vector<Memory> blocks_;
  int64_t bytes_ = 0;  // Of the last block.
};

}  // namespace reflexd::cuda
