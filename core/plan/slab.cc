#include "core/plan/slab.h"

#include <algorithm>
#include <new>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr int64_t kSmallestChunkFloats = 16 * 1024;
constexpr int64_t kLargestChunkRows = int64_t{kSlotRowMask} + 1;

}  // namespace

absl::Status Slab::Allocate(absl::Span<Slot> slots) {
  if (row_size_ == 0) {
    std::ranges::fill(slots, kInitialSlot);
    return absl::OkStatus();
  }
  const MutexLock lock(mutex_);
  while (free_.size() < slots.size()) {
    RETURN_IF_ERROR(Grow(std::ssize(slots) - std::ssize(free_)));
  }
  for (Slot& slot : slots) {
    slot = free_.back();
    free_.pop_back();
  }
  return absl::OkStatus();
}

void Slab::Free(absl::Span<const Slot> slots) {
  if (row_size_ == 0) return;
  const MutexLock lock(mutex_);
  for (const Slot slot : slots) {
    if (slot != kInitialSlot) free_.push_back(slot);
  }
}

int64_t Slab::bytes() const {
  const MutexLock lock(mutex_);
  return capacity_ * row_size_ * int64_t{sizeof(float)};
}

void Slab::AddHolder(const void* holder) {
  const MutexLock lock(mutex_);
  holders_.push_back(holder);
}

void Slab::RemoveHolder(const void* holder) {
  const MutexLock lock(mutex_);
  std::erase(holders_, holder);
}

bool Slab::IsOldestHolder(const void* holder) const {
  const MutexLock lock(mutex_);
  return holders_.front() == holder;
}

absl::Status Slab::Initialize(absl::Span<const float> initial_state) {
  if (row_size_ == 0) return absl::OkStatus();
  Slot first = kInitialSlot;
  RETURN_IF_ERROR(Allocate({&first, 1}));
  return Write(first, initial_state);
}

absl::Status Slab::Grow(int64_t missing) {
  if (chunks_ == kMaxSlabChunks) {
    return absl::ResourceExhaustedError(
        "no room for more session state; close sessions");
  }
  // Grow by half, or by less and less when memory is short.
  const int64_t least = std::min(
      std::max(missing, kSmallestChunkFloats / row_size_), kLargestChunkRows);
  int64_t rows = std::clamp(capacity_ / 2, least, kLargestChunkRows);
  while (true) {
    absl::Status status = AddChunk(chunks_, rows);
    if (status.ok()) break;
    if (rows == least || !absl::IsResourceExhausted(status)) return status;
    rows = std::max(rows / 2, least);
  }
  capacity_ += rows;
  free_.reserve(capacity_);  // So that Free never allocates.
  const Slot base = static_cast<Slot>(chunks_++) << kSlotRowBits;
  while (rows > 0) free_.push_back(base + static_cast<Slot>(--rows));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<HostSlab>> HostSlab::Create(
    absl::Span<const float> initial_state) {
  std::unique_ptr<HostSlab> slab(new HostSlab(std::ssize(initial_state)));
  RETURN_IF_ERROR(slab->Initialize(initial_state));
  return slab;
}

absl::Status HostSlab::ReadRows(absl::Span<const Slot> slots,
                                absl::Span<float* const> rows) const {
  for (size_t i = 0; i < slots.size(); ++i)
    std::copy_n(row(slots[i]), row_size(), rows[i]);
  return absl::OkStatus();
}

absl::Status HostSlab::WriteRows(absl::Span<const Slot> slots,
                                 absl::Span<const float* const> rows) {
  for (size_t i = 0; i < slots.size(); ++i)
    std::copy_n(rows[i], row_size(), row(slots[i]));
  return absl::OkStatus();
}

absl::Status HostSlab::AddChunk(int chunk, int64_t rows) {
  memory_[chunk].reset(new (std::nothrow) float[rows * row_size()]);
  if (memory_[chunk] != nullptr) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "out of memory for %s more of session state; close sessions",
      FormatBytes(rows * row_size() * int64_t{sizeof(float)})));
}

}  // namespace reflexd
