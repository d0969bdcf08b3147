#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/base/mutex.h"
#include "core/plan/slot.h"

namespace reflexd {

// The state rows of one model version, in its device's memory. It grows by
// chunks that never move, so batches keep running meanwhile. Thread-safe.
//
// A step reads one slot and writes another. The old state is therefore intact
// until the caller keeps the new slot, and a failed step has nothing to undo.
class Slab : public std::enable_shared_from_this<Slab> {
 public:
  virtual ~Slab() = default;

  // Fills `slots` with unused ones, or fails with RESOURCE_EXHAUSTED and takes
  // none. A model without state gets kInitialSlot for each.
  absl::Status Allocate(absl::Span<Slot> slots);
  // Ignores kInitialSlot.
  void Free(absl::Span<const Slot> slots);

  // Copy the whole row of each slot from or to its place on the host. A call
  // costs a GPU as much for one row as for thousands. No running batch may
  // write these slots.
  virtual absl::Status ReadRows(absl::Span<const Slot> slots,
                                absl::Span<float* const> rows) const = 0;
  virtual absl::Status WriteRows(absl::Span<const Slot> slots,
                                 absl::Span<const float* const> rows) = 0;

  absl::Status Read(Slot slot, absl::Span<float> row) const {
    return ReadRows({slot}, {row.data()});
  }
  absl::Status Write(Slot slot, absl::Span<const float> row) {
    return WriteRows({slot}, {row.data()});
  }

  int64_t row_size() const { return row_size_; }
  int64_t bytes() const;
  // With whatever else it holds on its device.
  virtual int64_t held_bytes() const { return bytes(); }

  // For SlabShare.
  void AddHolder(const void* holder);
  void RemoveHolder(const void* holder);
  bool IsOldestHolder(const void* holder) const;

 protected:
  explicit Slab(int64_t row_size) : row_size_(row_size) {}

  // Makes the first chunk and fills kInitialSlot. Call it once, before use.
  absl::Status Initialize(absl::Span<const float> initial_state);

  // Provides memory for `rows` rows as chunk number `chunk`.
  virtual absl::Status AddChunk(int chunk, int64_t rows) = 0;

 private:
  absl::Status Grow(int64_t missing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t row_size_;
  mutable Mutex mutex_;
  std::vector<Slot> free_ ABSL_GUARDED_BY(mutex_);
  std::vector<const void*> holders_ ABSL_GUARDED_BY(mutex_);
  int chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t capacity_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A slab in ordinary memory.
class HostSlab final : public Slab {
 public:
  static absl::StatusOr<std::unique_ptr<HostSlab>> Create(
      absl::Span<const float> initial_state);

  float* row(Slot slot) const {
    return memory_[slot >> kSlotRowBits].get() +
           (slot & kSlotRowMask) * row_size();
  }

  absl::Status ReadRows(absl::Span<const Slot> slots,
                        absl::Span<float* const> rows) const override;
  absl::Status WriteRows(absl::Span<const Slot> slots,
                         absl::Span<const float* const> rows) override;

 private:
  using Slab::Slab;
  absl::Status AddChunk(int chunk, int64_t rows) override;

  // An entry is set once, before any of its slots is handed out.
  std::array<std::unique_ptr<float[]>, kMaxSlabChunks> memory_;
};

}  // namespace reflexd
