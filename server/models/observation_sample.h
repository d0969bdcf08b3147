#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/base/mutex.h"
#include "core/plan/input_values.h"
#include "core/plan/plan.h"
#include "server/observe/clock.h"

namespace reflexd {

// Short sequences of inputs, each from one robot, ready to be run.
struct Observations {
  int64_t steps = 0;             // Of the longest sequence.
  std::vector<int64_t> lengths;  // Of each.
  // For each port, [steps, sequences, size]. A sequence that has ended repeats
  // its last step.
  std::vector<std::vector<float>> ports;

  int64_t sequences() const { return std::ssize(lengths); }
  // Without the repeats.
  int64_t rows() const;
  // Whether row number `row` of the steps * sequences is no repeat.
  bool IsReal(int64_t row) const {
    return row / sequences() < lengths[row % sequences()];
  }
};

// A random sample of the inputs of a version's latest steps, in memory that is
// set aside once. For a model with state it keeps runs of consecutive steps.
// Thread-safe.
class ObservationSample {
 public:
  // One that is not `wanted` keeps nothing.
  ObservationSample(const Plan& plan, bool wanted);

  // Offers row `row` of each port's values. Once the sample is full, most calls
  // take no lock and write to no shared memory.
  void Offer(absl::Span<const InputValues> ports, int64_t row, uint64_t robot,
             bool started) {
    if (capacity_ == 0) return;
    const bool followed =
        length_ > 1 &&
        followed_[robot % kRuns].load(std::memory_order_relaxed) == (robot | 1);
    if (followed || Draw() < odds_.load(std::memory_order_relaxed))
      Keep(ports, row, robot, started);
  }

  // Renews the sample eight times as quickly, at as many times the cost.
  void set_eager(bool eager);

  Observations Read() const;
  // The most sequences that it holds.
  int64_t capacity() const { return capacity_; }
  int64_t bytes() const {
    return capacity_ * length_ * row_size_ * int64_t{sizeof(float)};
  }

 private:
  // How many runs are kept for a model with state, and so how many robots can
  // be followed at once.
  static constexpr int64_t kRuns = 32;

  struct Run {
    int64_t length = 0;
    int64_t follower = -1;  // Its place in `followed_`, while it grows.
    TimePoint extended;
  };

  // Uniform below 2^32.
  static uint64_t Draw() {
    thread_local uint64_t state = 0;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return state >> 32;
  }

  void Keep(absl::Span<const InputValues> ports, int64_t row, uint64_t robot,
            bool started);
  // The run that this step belongs in, or -1.
  int64_t RunFor(uint64_t robot, bool started)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StopFollowing(Run& run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetOdds() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Plan& plan_;
  const int64_t row_size_;
  int64_t length_ = 1;  // Of a complete run.
  int64_t capacity_ = 0;

  // These two are written only under the mutex. The first is the chance that a
  // row starts a run, out of 2^32. The second has `robot | 1`, or 0 for none.
  std::atomic<uint64_t> odds_ = 0;
  std::array<std::atomic<uint64_t>, kRuns> followed_{};

  // On a cache line of its own, so that locking does not slow other readers.
  alignas(64) mutable Mutex mutex_;
  bool eager_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t runs_begun_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Run> runs_ ABSL_GUARDED_BY(mutex_);  // A ring.
  std::array<int64_t, kRuns> run_of_follower_ ABSL_GUARDED_BY(mutex_) = {};
  // [capacity_, length_, row_size_].
  std::unique_ptr<float[]> values_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
