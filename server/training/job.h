#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "server/training/learner.h"

namespace reflexd {

// One training job, running or not. It saves, resumes and publishes what its
// Learner learns. Thread-safe.
//
// Whatever changes it is a command. Commands run in order on the job's own
// thread, between steps; the thread exists only while there is something to do.
// A command's callback is called once, on that thread, or at once if too many
// wait. A command whose request was applied before does nothing, and succeeds.
//
// Each replica on a shared store has a Job for every job, but only the one with
// the lease runs it. A command first brings the lease here, and with it the
// job, from its checkpoint.
class Job {
 public:
  using Done = std::function<void(absl::Status)>;
  using Cancelled = std::function<bool()>;
  using Watcher = std::function<void()>;

  Job(const TrainingContext& context, LearnerFactory make_learner,
      stored::Job record);
  // Saves a running job, to go on after a restart. Commands that have not begun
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
  void Resume(RequestKey request, Done done);
  void Cancel(RequestKey request, Done done);
  void Finish(RequestKey request, Done done);
  void Delete(RequestKey request, Done done);
  // These two borrow their other arguments until `done`.
  void Publish(const api::PublishJobRequest& request,
               api::PublishJobResponse& response, Done done);
  void Feed(absl::Span<const InputTensor> batch, api::FeedJobResponse& response,
            Done done);

 private:
  static constexpr std::chrono::milliseconds kReportPeriod{100};

  struct Command {
    std::function<absl::Status()> work;
    Done done;
    RequestKey request;
    // Where the reply goes if the request was applied before. May be null.
    google::protobuf::Message* response = nullptr;
    bool urgent = true;  // Whether to ask another replica for the job.
  };

  void Enqueue(Command command);
  void Work();
  void Announce();
  bool HasNews() const;
  void SetReport(const api::Job& job);

  // The rest runs on the job's thread. A `request` gets its receipt together
  // with the change of state that it asked for.
  absl::Status Run(const Command& command);
  absl::Status AcquireLease(bool urgent);
  // Stops running the job here, and leaves it to whichever server comes next.
  void Pause(bool save);
  absl::Status StartLearner(Graph policy, const Cancelled& cancelled);
  absl::Status RestoreLearner(const RequestKey& request);
  absl::Status SetRunning(stored::Job record, std::unique_ptr<Learner> learner);
  // Restores the learner, and does what was due after its checkpoint.
  absl::Status ResumeFromCheckpoint(const RequestKey& request);
  absl::Status TrainSlice();
  absl::Status AfterSteps(uint64_t before);
  absl::Status Checkpoint();
  absl::Status LastCheckpoint();
  absl::Status PublishIfDue();
  absl::Status Succeed(const RequestKey& request = {});
  absl::Status Stop(api::JobState state, absl::string_view error,
                    const RequestKey& request = {});
  // An error of the run itself ends the job. Returns `status`.
  absl::Status EndOnError(absl::Status status);
  void DropOwnedDatasets();
  absl::Status NotRunning(const char* action) const;

  const TrainingContext context_;
  const LearnerFactory make_learner_;
  SharedStore* const shared_;  // May be null.
  const ObjectKey key_;
  stored::Job record_;
  std::unique_ptr<Learner> learner_;  // Null unless the job runs here.
  TimePoint saved_at_;
  TimePoint announced_at_;
  TimePoint shared_at_;
  bool deleted_ = false;
  std::atomic<bool> leased_ = false;

  mutable Mutex mutex_;
  CondVar posted_;
  std::deque<Command> commands_ ABSL_GUARDED_BY(mutex_);
  bool working_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const api::Job> report_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, Watcher> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
