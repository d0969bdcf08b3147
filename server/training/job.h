#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "server/training/job_run.h"

namespace reflexd {

// One training job, running or not. Thread-safe.
//
// Whatever changes it is an errand. Errands run in order on the job's own
// thread, between steps; the thread exists only while there is something to do.
// An errand's callback is called once, on that thread, or at once if too many
// wait.
//
// Each replica on a shared store has a Job for every job, but only the one with
// the lease runs it. An errand first brings the lease here, and with it the
// job, from its checkpoint.
class Job {
 public:
  using Done = std::function<void(absl::Status)>;
  using Cancelled = std::function<bool()>;
  using Watcher = std::function<void()>;

  Job(const TrainingContext& context, stored::Job record);
  // Saves a running job, to go on after a restart. Errands that have not begun
  // get UNAVAILABLE.
  ~Job();

  // The latest report.
  std::shared_ptr<const api::Job> report() const;
  // Calls `wake` once, when the report is no longer `seen`; perhaps at once.
  void AwaitChange(const std::shared_ptr<const api::Job>& seen,
                   const void* watcher, Watcher wake);
  // Calls that watcher's `wake` now, if it is still waiting.
  void Interrupt(const void* watcher);

  // Reports what the store says, unless the job is here. Returns whether it
  // did.
  bool Observe(const api::Job& stored);
  // Runs the job here if it is meant to be running, and no other replica has
  // it.
  void Adopt();

  // It gives up if `cancelled` says so before the job is stored.
  void Start(Graph graph, Cancelled cancelled, Done done);
  void Resume(Done done);
  void Cancel(Done done);
  void Finish(Done done);
  void Delete(Done done);
  // These two borrow their other arguments until `done`.
  void Publish(const api::PublishJobRequest& request,
               api::PublishJobResponse& response, Done done);
  void Feed(absl::Span<const InputTensor> batch, api::FeedJobResponse& response,
            Done done);

 private:
  struct Errand {
    std::function<absl::Status()> work;
    Done done;
    bool urgent = true;  // Whether to ask another replica for the job.
  };

  void Post(Errand errand);
  void Work();
  void Announce();
  void SetReport(const api::Job& job);

  // The rest runs on the job's thread.
  absl::Status Run(const Errand& errand);
  absl::Status TakeOver(bool urgent);
  // Saves the job if it can, and stops running it here.
  void SetDown(bool save);
  absl::Status GoOn();
  absl::Status Begin(std::optional<Graph> graph, const Cancelled& cancelled);
  absl::Status TrainAWhile();
  absl::Status AfterSteps();
  absl::Status Checkpoint();
  absl::Status LastCheckpoint();
  absl::Status PublishIfDue();
  absl::Status Succeed();
  absl::Status Stop(api::JobState state, absl::string_view error = "");
  // An error of the run itself ends the job. Returns `status`.
  absl::Status EndOnError(absl::Status status);
  void DropOwnedDatasets();
  absl::Status NotRunning(const char* wish) const;

  const TrainingContext context_;
  SharedStore* const shared_;  // May be null.
  const ObjectKey key_;
  stored::Job record_;
  std::unique_ptr<JobRun> run_;
  TimePoint saved_at_;
  TimePoint announced_at_;
  TimePoint shared_at_;
  bool deleted_ = false;
  std::atomic<bool> leased_ = false;

  mutable Mutex mutex_;
  CondVar posted_;
  std::deque<Errand> errands_ ABSL_GUARDED_BY(mutex_);
  bool working_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const api::Job> report_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, Watcher> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
