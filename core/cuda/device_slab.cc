#include "core/cuda/device_slab.h"

#include <utility>

#include "core/base/status.h"

namespace reflexd::cuda {

absl::StatusOr<std::unique_ptr<DeviceSlab>> DeviceSlab::Create(
    Device& device, ByteCount& held, absl::Span<const float> initial_state) {
  std::unique_ptr<DeviceSlab> slab(
      new DeviceSlab(device, held, std::ssize(initial_state)));
  if (initial_state.empty()) return slab;
  ASSIGN_OR_RETURN(slab->stream_, device.NewStream());
  ASSIGN_OR_RETURN(slab->table_,
                   device.Allocate(kMaxSlabChunks * sizeof(float*), held));
  RETURN_IF_ERROR(slab->Initialize(initial_state));
  return slab;
}

absl::Status DeviceSlab::Read(Slot slot, absl::Span<float> row) const {
  if (row_size() == 0) return absl::OkStatus();
  return device_.Read(stream_, row.data(), Address(slot), row_bytes());
}

absl::Status DeviceSlab::Write(Slot slot, absl::Span<const float> row) {
  if (row_size() == 0) return absl::OkStatus();
  return device_.Write(stream_, Address(slot), row.data(), row_bytes());
}

absl::Status DeviceSlab::AddChunk(int chunk, int64_t rows) {
  ASSIGN_OR_RETURN(
      Memory memory,
      Within("session state", device_.Allocate(rows * row_bytes(), held_)));
  const void* address = memory.get();
  RETURN_IF_ERROR(device_.Write(stream_,
                                static_cast<float**>(table_.get()) + chunk,
                                &address, sizeof(address)));
  chunks_[chunk] = std::move(memory);
  return absl::OkStatus();
}

float* DeviceSlab::Address(Slot slot) const {
  return static_cast<float*>(chunks_[slot >> kSlotRowBits].get()) +
         (slot & kSlotRowMask) * row_size();
}

}  // namespace reflexd::cuda
