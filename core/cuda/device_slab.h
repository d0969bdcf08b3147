#pragma once

#include <array>
#include <memory>

#include "core/cuda/device.h"
#include "core/plan/slab.h"

namespace reflexd::cuda {

// A slab in device memory. Kernels find a slot through a table of chunks whose
// address never changes, so captured graphs stay valid as it grows. It has its
// own stream, and so never waits for a lane.
class DeviceSlab final : public Slab {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceSlab>> Create(
      Device& device, absl::Span<const float> initial_state);

  const Device& device() const { return device_; }
  int64_t held_bytes() const override { return held_; }

  // A device address; null for a model without state.
  float* const* chunk_table() const {
    return static_cast<float* const*>(table_.get());
  }

  absl::Status ReadRows(absl::Span<const Slot> slots,
                        absl::Span<float* const> rows) const override;
  absl::Status WriteRows(absl::Span<const Slot> slots,
                         absl::Span<const float* const> rows) override;

 private:
  DeviceSlab(Device& device, int64_t row_size)
      : Slab(row_size), device_(device) {}

  absl::Status AddChunk(int chunk, int64_t rows) override;
  // Copies between `slots` and the staged rows, in one launch.
  absl::Status Transfer(Code direction, absl::Span<const Slot> slots) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(staging_mutex_);
  // The staging memory holds rows, and then a slot for each.
  float* StagedRow(size_t index) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(staging_mutex_) {
    return static_cast<float*>(staging_.host.get()) + index * row_size();
  }
  int64_t row_bytes() const { return row_size() * int64_t{sizeof(float)}; }

  Device& device_;
  ByteCount held_ = 0;
  Stream stream_;
  Memory table_;
  size_t staged_rows_ = 0;  // The most in one launch.
  mutable Mutex staging_mutex_;
  MappedMemory staging_ ABSL_GUARDED_BY(staging_mutex_);
  // An entry is set once, here and in the table, before any of its slots is
  // handed out.
  std::array<Memory, kMaxSlabChunks> chunks_;
};

}  // namespace reflexd::cuda
