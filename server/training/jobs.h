#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/observe/metrics.h"
#include "server/training/job.h"
#include "server/training/supervised_learner.h"

namespace reflexd {

inline constexpr int kMaxRunningJobs = 16;
// Beyond this, the oldest one that has succeeded or diverged is forgotten.
inline constexpr size_t kMaxJobs = 1000;

// A server's datasets and training jobs. Thread-safe. The methods that return a
// status may wait for a job or for the disk.
class Jobs {
 public:
  Jobs(Catalog& catalog, Store& store, Devices& devices, int64_t max_bytes,
       LearnerFactory make_learner = MakeSupervisedLearner)
      : memory_(max_bytes),
        datasets_(store),
        context_{catalog, store, devices, datasets_, memory_},
        make_learner_(std::move(make_learner)) {}

  // Reads the store, and sets the jobs that were running going again.
  absl::Status Load();

  // Takes up what other replicas have done, and the jobs that they have left.
  absl::Status Refresh();

  const TrainingContext& context() const { return context_; }
  absl::StatusOr<std::shared_ptr<Job>> Find(const std::string& id);
  // Oldest first.
  std::vector<std::shared_ptr<const api::Job>> List() const;

  absl::Status Start(const api::StartJobRequest& request,
                     const Job::Cancelled& cancelled, api::Job& response);
  absl::Status Resume(const std::string& id, const RequestKey& key,
                      api::Job& response);
  absl::Status Delete(const std::string& id, const RequestKey& key);
  absl::Status DeleteDataset(const std::string& id, const RequestKey& key);

  void Collect(MetricSink& sink) const;

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    RequestKey request;
    int64_t stamp = 0;  // Of the record that it last read from a shared store.
  };

  // Runs `task` while no replica starts a job or deletes a dataset.
  absl::Status Admitting(const std::function<absl::Status()>& task);
  absl::Status Admit(const api::StartJobRequest& request,
                     const Job::Cancelled& cancelled, api::Job& response);
  absl::Status Mirror(const std::string& id, int64_t stamp);

  // For a job that is not running yet.
  absl::Status CheckRoomToRun(const std::string& model,
                              const api::TrainingSettings& settings) const;
  // To make room for another. Empty if there is room.
  absl::StatusOr<std::string> JobToForget() const;
  // The policy to start from. It notes in `record` how the model stands now.
  absl::StatusOr<Graph> StartingPoint(const api::StartJobRequest& request,
                                      stored::Job& record) const;

  MemoryBudget memory_;
  Datasets datasets_;
  const TrainingContext context_;
  const LearnerFactory make_learner_;

  Mutex admitting_;  // Held while a job starts, or a dataset is deleted.
  Mutex refreshing_ ABSL_ACQUIRED_AFTER(admitting_);
  mutable Mutex mutex_ ABSL_ACQUIRED_AFTER(refreshing_);
  // The job that is being started, and may be stored before it is in `jobs_`.
  std::string starting_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Entry> jobs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
