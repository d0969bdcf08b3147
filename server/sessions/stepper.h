#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/mutex.h"
#include "core/base/receiver.h"
#include "server/sessions/admission.h"
#include "server/sessions/backlog.h"
#include "server/sessions/batch_runner.h"
#include "server/sessions/recorder.h"
#include "server/sessions/session_image.h"
#include "server/sessions/session_source.h"
#include "server/sessions/step_workers.h"

namespace reflexd {

// What the steppers of one server share. It must outlive them.
struct StepperContext {
  const Clock& clock;
  Duration session_ttl;  // Zero for never.
  SessionQuota& quota;
  StepWorkers& workers;
  const std::atomic<bool>& stopped;  // See Dispatcher::Stop.
  SessionSource* source = nullptr;   // Null for a server on its own.
  Duration max_queue_time{};         // Zero for no limit.
};

// Steps one model's sessions. Jobs that arrive while it is busy form its next
// batch; nothing waits for a batch to fill. Thread-safe.
class Stepper : public std::enable_shared_from_this<Stepper> {
 public:
  Stepper(Lineup lineup, const StepperContext& context);

  Model& model() { return model_; }
  Recorder& recorder() { return recorder_; }
  const StepMetrics& metrics() const { return metrics_; }

  // Calls job.done once, perhaps before it returns. With a `receiver`, jobs
  // that have already arrived there may share its batch.
  void Submit(StepJob& job, Receiver* receiver = nullptr);

  // Calls `then` once those of the sessions that a stopped replica left are
  // here: at once, on a server without replicas.
  void Fetch(absl::string_view owner, std::vector<absl::string_view> ids,
             std::function<void()> then);
  // Returns how many were open.
  absl::StatusOr<int64_t> Close(absl::string_view owner,
                                absl::Span<const absl::string_view> ids);
  absl::StatusOr<SessionPage> List(size_t start, size_t count, bool with_state);
  // Opens all of `images` or none, leaving out those that are open here at that
  // step or a later one. Returns how many it opened. They must fit their
  // versions.
  absl::StatusOr<int64_t> Restore(absl::Span<const SessionImage> images,
                                  bool beyond_limit);
  bool idle() const;
  int64_t open_sessions() const;

  // Frees expired sessions. A step never sees one, swept or not.
  void Sweep();

 private:
  // The means to run one batch at a time.
  struct Shift {
    std::vector<StepJob*> jobs;
    BatchRunner runner;
    // The wait for a worker, which other models share, counts as its time.
    TimePoint posted = kNever;
    bool full = false;  // Whether it could have taken no further job.
  };

  void Enqueue(StepJob& job, Receiver* receiver);
  // Sets the job's cost, and refuses it if too much is waiting.
  absl::Status CheckRoom(const Version& active, StepJob& job)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What the source should be asked before the job runs. Nothing, if it has no
  // ids.
  SessionSource::Wish WishOf(const Lineup& lineup, StepJob& job,
                             const Admission& admission)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Notes a job whose time ran out while the source was asked.
  void NoteSoughtInVain(const StepJob& job)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs one batch, and then posts itself again or puts `shift` back.
  void RunBatch(Shift* shift);
  // On this thread, if it turns out cheap.
  void StartBatch(const Lineup& lineup, Shift* shift);
  void PostBatch(Shift* shift);
  void TakeJobs(const Lineup& lineup, Shift& shift);
  // Visits with the lock held, letting steps in now and then. Fails on a stop.
  absl::Status ForEachIndex(
      size_t count, absl::FunctionRef<void(size_t, const Admission&)> visit);
  Admission AdmissionNow() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const StepperContext context_;
  Model model_;
  Recorder recorder_;
  StepMetrics metrics_;
  // From a refusal until the queue is no longer crowded. Only a hint.
  std::atomic<bool> overloaded_ = false;

  mutable Mutex mutex_;
  SessionTable table_ ABSL_GUARDED_BY(mutex_);
  StepJob* queue_head_ ABSL_GUARDED_BY(mutex_) = nullptr;
  StepJob* queue_tail_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int64_t queued_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Itself, while a receiver is about to start a batch.
  std::shared_ptr<Stepper> gathering_ ABSL_GUARDED_BY(mutex_);
  Backlog backlog_ ABSL_GUARDED_BY(mutex_);
  std::deque<Shift> shifts_ ABSL_GUARDED_BY(mutex_);
  std::vector<Shift*> idle_shifts_ ABSL_GUARDED_BY(mutex_);
  // Hashes of those jobs' sessions, for which the source is not asked again for
  // a moment. Or else a source slower than a robot's deadline would stop it.
  absl::flat_hash_set<size_t> sought_ ABSL_GUARDED_BY(mutex_);
  TimePoint sought_until_ ABSL_GUARDED_BY(mutex_);
  // No session has been idle since before this.
  TimePoint oldest_use_ ABSL_GUARDED_BY(mutex_);
  int64_t restores_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reflexd
