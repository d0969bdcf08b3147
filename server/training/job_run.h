#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/train/epochs.h"
#include "server/training/datasets.h"

namespace reflexd {

// What the jobs of one server share. It must outlive them.
struct TrainingContext {
  Catalog& catalog;
  Datasets& datasets;
  MemoryBudget& memory;
};

// A running job's trainer and data. It reports into the record. Steps run on a
// thread of idle priority, which may be starved for long, so whatever others
// may wait for is done on the calling thread. For one thread at a time.
class JobRun {
 public:
  // For a new job, `graph` is its start. Without one it goes on from the stored
  // checkpoint.
  static absl::StatusOr<std::unique_ptr<JobRun>> Create(
      const TrainingContext& context, stored::Job& record,
      std::optional<Graph> graph);

  bool live() const { return !epochs_.has_value(); }
  uint64_t steps() const { return trainer_->steps(); }

  // Takes steps from the dataset for some tens of milliseconds, but none after
  // step `last`.
  absl::Status Train(uint64_t last);

  // For a live job. A batch that CheckBatch has refused changes nothing.
  absl::StatusOr<Dataset> CheckBatch(absl::Span<const InputTensor> tensors,
                                     std::string& digest);
  // Returns the batch's loss.
  absl::StatusOr<double> Feed(Dataset batch, const std::string& digest);

  // Takes a step with the batches that are waiting for more, if there are any.
  absl::Status Flush();

  // Does nothing without validation data, or twice at one step.
  absl::Status Validate();
  absl::StatusOr<TrainerState> Snapshot();

 private:
  JobRun(const TrainingContext& context, stored::Job& record)
      : context_(context), record_(record), share_(context.memory) {}

  api::Job& job() { return *record_.mutable_job(); }
  absl::Status Initialize(std::optional<Graph> graph);
  absl::StatusOr<Dataset> ReadDataset(const std::string& id, const Loss& loss);
  absl::Status SizeBatches(TrainerSettings& settings);
  absl::Status PlanSteps(TrainerSettings& settings);
  void NoteIdleSettings();
  void Note(const Trainer::Report& report);
  void Report();
  absl::Status Compute(const std::function<absl::Status()>& work);

  const TrainingContext context_;
  stored::Job& record_;
  MemoryBudget::Share share_;
  ThreadPool worker_{"reflexd-train", 1, ThreadPool::Priority::kIdle};
  std::shared_ptr<const Plan> plan_;
  std::optional<Dataset> data_;
  std::optional<Dataset> validation_data_;
  std::optional<Epochs> epochs_;
  std::vector<int64_t> validation_sequences_;
  std::unique_ptr<Trainer> trainer_;
  std::optional<uint64_t> validated_step_;
  uint32_t fed_batches_ = 0;  // Since the last step.

  // Sums over the steps since the last report.
  Trainer::Report unreported_;
  int64_t unreported_steps_ = 0;
  TimePoint reported_at_;
};

}  // namespace reflexd
