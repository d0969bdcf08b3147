#pragma once

#include <functional>
#include <memory>
#include <string>

#include "server/training/datasets.h"
#include "server/training/job_record.h"

namespace reflexd {

// What the jobs of one server share. It must outlive them.
struct TrainingContext {
  Catalog& catalog;
  Store& store;
  Devices& devices;
  Datasets& datasets;
  MemoryBudget& memory;
};

// The algorithm of a running job. The Job above it keeps the lease, decides
// when to save and to publish, and answers calls; the learner only improves its
// own copy of a policy, and reports its progress into the job's record.
//
// Only the job's thread calls it. Except from Accept, an error ends the job, as
// diverged if it is OUT_OF_RANGE.
class Learner {
 public:
  // Trains on a batch that was accepted, and returns that batch's loss.
  using Update = std::function<absl::StatusOr<double>()>;

  virtual ~Learner() = default;

  // Called once the job is stored as running, and before all that follows. Only
  // from here on may it change what the server does.
  virtual absl::Status Begin() { return absl::OkStatus(); }

  virtual uint64_t steps() const = 0;
  // Whether Train has nothing to do. The job then asks again after a pause.
  virtual bool waits_for_data() const = 0;

  // Takes steps for some tens of milliseconds, or until step `last`. Steps that
  // come in batches may pass that, but never the job's total.
  virtual absl::Status Train(uint64_t last) = 0;
  // Checks a batch from FeedJob. One that is refused changes nothing.
  virtual absl::StatusOr<Update> Accept(
      absl::Span<const InputTensor> batch) = 0;
  // Takes a step with the data that is waiting for more, if there is any.
  virtual absl::Status Flush() = 0;

  // The job sets the checkpoint's step, and stores it.
  virtual absl::StatusOr<JobCheckpoint> Snapshot() = 0;
  // Why the policy of the last checkpoint is not good enough to become active,
  // as a clause to follow "because". Empty if it is good enough.
  virtual absl::StatusOr<std::string> ReasonToHold() = 0;
};

// Makes a job's learner. `start` is the policy that a new job starts from, with
// no numbers, or else the stored checkpoint. `record` outlives the learner.
using LearnerFactory = std::function<absl::StatusOr<std::unique_ptr<Learner>>(
    const TrainingContext& context, stored::Job& record,
    const JobCheckpoint& start)>;

}  // namespace reflexd
