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
      Device& device, ByteCount& held, absl::Span<const float> initial_state);

  // A device address; null for a model without state.
  float* const* chunk_table() const {
    return static_cast<float* const*>(table_.get());
  }

  absl::Status Read(Slot slot, absl::Span<float> row) const override;
  absl::Status Write(Slot slot, absl::Span<const float> row) override;

 private:
  DeviceSlab(Device& device, ByteCount& held, int64_t row_size)
      : Slab(row_size), device_(device), held_(held) {}

  absl::Status AddChunk(int chunk, int64_t rows) override;
  float* Address(Slot slot) const;
  int64_t row_bytes() const { return row_size() * int64_t{sizeof(float)}; }

  Device& device_;
  ByteCount& held_;
  Stream stream_;
  Memory table_;
  // An entry is set once, here and in the table, before any of its slots is
  // handed out.
  std::array<Memory, kMaxSlabChunks> chunks_;
};

}  // namespace reflexd::cuda
