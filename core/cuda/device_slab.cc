#include "core/cuda/device_slab.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/cuda/queue.h"

namespace reflexd::cuda {

absl::StatusOr<std::unique_ptr<DeviceSlab>> DeviceSlab::Create(
    Device& device, absl::Span<const float> initial_state) {
  std::unique_ptr<DeviceSlab> slab(
      new DeviceSlab(device, std::ssize(initial_state)));
  if (initial_state.empty()) return slab;
  ASSIGN_OR_RETURN(slab->stream_, device.NewStream());
  ASSIGN_OR_RETURN(
      slab->table_,
      device.Allocate(kMaxSlabChunks * sizeof(float*), slab->held_));
  constexpr int64_t kMostRows = 4096;
  constexpr int64_t kMostBytes = int64_t{4} << 20;
  const int64_t rows =
      std::clamp<int64_t>(kMostBytes / slab->row_bytes(), 1, kMostRows);
  slab->staged_rows_ = rows;
  {
    const MutexLock lock(slab->staging_mutex_);
    ASSIGN_OR_RETURN(slab->staging_,
                     device.AllocateMapped(
                         rows * (slab->row_bytes() + int64_t{sizeof(Slot)})));
  }
  RETURN_IF_ERROR(slab->Initialize(initial_state));
  return slab;
}

absl::Status DeviceSlab::ReadRows(absl::Span<const Slot> slots,
                                  absl::Span<float* const> rows) const {
  if (row_size() == 0) return absl::OkStatus();
  for (size_t first = 0; first < slots.size(); first += staged_rows_) {
    const auto piece = slots.subspan(first, staged_rows_);
    const MutexLock lock(staging_mutex_);
    RETURN_IF_ERROR(Transfer(Code::kReadStates, piece));
    for (size_t i = 0; i < piece.size(); ++i)
      std::copy_n(StagedRow(i), row_size(), rows[first + i]);
  }
  return absl::OkStatus();
}

absl::Status DeviceSlab::WriteRows(absl::Span<const Slot> slots,
                                   absl::Span<const float* const> rows) {
  if (row_size() == 0) return absl::OkStatus();
  for (size_t first = 0; first < slots.size(); first += staged_rows_) {
    const auto piece = slots.subspan(first, staged_rows_);
    const MutexLock lock(staging_mutex_);
    for (size_t i = 0; i < piece.size(); ++i)
      std::copy_n(rows[first + i], row_size(), StagedRow(i));
    RETURN_IF_ERROR(Transfer(Code::kWriteStates, piece));
  }
  return absl::OkStatus();
}

absl::Status DeviceSlab::Transfer(Code direction,
                                  absl::Span<const Slot> slots) const {
  RETURN_IF_ERROR(device_.health());
  std::ranges::copy(slots, reinterpret_cast<Slot*>(StagedRow(staged_rows_)));
  auto* rows = static_cast<float*>(staging_.device);
  const auto* staged_slots =
      reinterpret_cast<const Slot*>(rows + staged_rows_ * row_size());
  const auto size = static_cast<int>(row_size());
  const KernelArgs args{.rows = static_cast<int>(slots.size()),
                        .chunks = chunk_table(),
                        .state_size = size,
                        .from = staged_slots,
                        .to = staged_slots,
                        .state_copies = rows};
  Runtime& runtime = device_.runtime();
  return device_.Wait(
      stream_, runtime.Launch(stream_.get(),
                              SpreadLaunch({.code = direction, .items = size},
                                           args, runtime.info())));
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

}  // namespace reflexd::cuda
