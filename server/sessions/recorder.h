#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "server/sessions/gathered_steps.h"
#include "server/sessions/step_observer.h"

namespace reflexd {

// Gathers a model's steps and their outcomes, until the experience log takes
// them. A step only copies its values here, and what finds no room is dropped
// and counted. Thread-safe.
class Recorder final : public StepObserver {
 public:
  // Where the steps are meant to go: `record`, or `record-rows` without it.
  enum Destination { kStore, kMemory };

  // The most that it gathers while the log is held up.
  static constexpr int64_t kMaxBytes = int64_t{256} << 20;

  void Configure(const ModelSnapshot& snapshot);
  // In place of Configure: it gathers only that version's steps, with their
  // inputs as the guards left them, or with 0 nothing.
  void GatherOnly(uint64_t version);

  void Observe(const StepJob& job) override;
  void ObserveOutcomes(absl::Span<const Outcome> outcomes) override;
  void ObserveClose(const SessionKey& session, uint32_t mark) override;

  // Null if it has nothing. Returning it spares later steps their allocations.
  std::unique_ptr<GatheredSteps> Take(Destination destination);
  void Return(std::unique_ptr<GatheredSteps> steps);
  int64_t BytesFor(Destination destination) const;
  // The steps that it has had no room for since the last call.
  int64_t TakeDropped(Destination destination);

  // When it last began to gather for memory. Earlier steps count as discarded.
  int64_t memory_since() const;

 private:
  struct Shelf {
    std::unique_ptr<GatheredSteps> steps;
    int64_t dropped = 0;
  };

  bool Takes(uint64_t version) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return only_version_ == 0 || version == only_version_;
  }
  // Null if it is full.
  GatheredSteps* Room() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The first of `count` times that no other entry has.
  int64_t TakeTimes(size_t count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> on_ = false;
  mutable Mutex mutex_;
  Destination destination_ ABSL_GUARDED_BY(mutex_) = kStore;
  uint64_t only_version_ ABSL_GUARDED_BY(mutex_) = 0;
  std::array<Shelf, 2> shelves_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<GatheredSteps> spare_ ABSL_GUARDED_BY(mutex_);
  int64_t next_time_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t memory_since_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reflexd
