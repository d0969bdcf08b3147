#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "core/base/mutex.h"
#include "server/sessions/backlog.h"
#include "server/sessions/batch_runner.h"
#include "server/sessions/hold_back.h"
#include "server/sessions/step_job.h"

namespace reflexd {

class Stepper;

// The right to run one batch at a time, with the buffers for it. Whoever gets a
// slot from the StepQueue has it alone until Release takes it back.
struct BatchSlot {
  size_t size_class = 0;
  std::vector<StepJob*> jobs;
  bool full = false;  // Whether it could have taken no further job.
  // The wait for a worker, which other models share, counts as its time.
  TimePoint posted = kNever;

  // What Release needs to know of the jobs, which are gone by then.
  std::vector<QueueCharge> charges;
  Duration cost{};
  Duration took{};

  std::shared_ptr<Stepper> keeper;  // While a receiver is about to start it.
  BatchRunner runner;
  std::vector<StepJob*> unblocked;
};

// The jobs that wait for one model. Tokens' names take turns, and share its
// memory fairly. Jobs of very different sizes wait apart and have slots of
// their own, so a control loop never waits behind a bulk request. Thread-safe.
class StepQueue {
 public:
  // With a `longest_wait` of zero, only deadlines limit the wait.
  explicit StepQueue(Duration longest_wait);

  // True from a refusal until the queue is no longer crowded. Only a hint.
  bool overloaded() const {
    return overloaded_.load(std::memory_order_relaxed);
  }
  // Whether Push would refuse the job now.
  absl::Status CheckRoom(const ModelSnapshot& snapshot, StepJob& job);

  // Adds the job, unless it would wait too long; the refusal may then carry a
  // RetryAfter. Returns a slot to start, or
  // null if a batch that is under way will take the job. With `gather`, the
  // slot is the only one given out until it takes its jobs.
  absl::StatusOr<BatchSlot*> Push(const ModelSnapshot& snapshot, StepJob& job,
                                  bool gather);
  // Puts jobs that a batch had set aside at the front. Returns slots to start.
  std::vector<BatchSlot*> PutBack(const ModelSnapshot& snapshot,
                                  absl::Span<StepJob* const> jobs);

  // Gives the slot about 2 ms of what is waiting.
  void Take(const ModelSnapshot& snapshot, BatchSlot& slot);
  // Takes the slot back after a batch, unless more is waiting for it.
  bool Release(BatchSlot& slot);

  bool idle() const;

 private:
  struct SizeClass {
    explicit SizeClass(Duration longest_wait) : backlog(longest_wait) {}

    FairQueue<StepJob> waiting;
    Backlog backlog;
    std::deque<BatchSlot> slots;
    std::vector<BatchSlot*> idle_slots;
    BatchSlot* gathering = nullptr;
  };

  // As JudgeWait, and tells a refused robot when to come back.
  absl::Status Judge(const ModelSnapshot& snapshot, StepJob& job)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Also sets the job's cost and charge.
  absl::Status JudgeWait(const ModelSnapshot& snapshot, StepJob& job)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  BatchSlot* IdleSlot(const Version& active, size_t size_class)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> overloaded_ = false;

  mutable Mutex mutex_;
  std::array<SizeClass, 3> classes_ ABSL_GUARDED_BY(mutex_);
  ShareLedger bytes_ ABSL_GUARDED_BY(mutex_);
  HoldBack hold_back_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
