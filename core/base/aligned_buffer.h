#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

// Zeroed floats that start on a cache line.
class AlignedBuffer {
 public:
  static absl::StatusOr<AlignedBuffer> Allocate(int64_t floats) {
    constexpr int64_t kLine = 64;
    AlignedBuffer buffer;
    buffer.bytes_ = (floats * int64_t{sizeof(float)} / kLine + 1) * kLine;
    buffer.data_.reset(
        static_cast<float*>(std::aligned_alloc(kLine, buffer.bytes_)));
    if (buffer.data_ == nullptr) {
      return absl::ResourceExhaustedError("out of memory for " +
                                          FormatBytes(buffer.bytes_));
    }
    std::fill_n(buffer.data(), floats, 0.0F);
    return buffer;
  }

  float* data() const { return data_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
  int64_t bytes_ = 0;
};

}  // namespace reflexd
