#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "core/train/trainer.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// Tells whether a supervised job's weights fit its data worse than its
// parent's. For a job that has no parent, or whose parent is gone, the active
// version stands in. Used by one thread at a time.
class ParentComparison {
 public:
  // Whether the job's policy makes activation depend on the comparison.
  static bool IsWanted(const api::Job& job);
  // Why the measured losses speak against activating, or empty.
  static std::string Verdict(const stored::Job& record);

  ParentComparison(const Catalog& catalog, Devices& devices,
                   MemoryBudget& memory)
      : catalog_(catalog), devices_(devices), memory_(memory) {}

  // If `policy` is not the parent, that is looked up when it is first needed.
  void StartFrom(const Graph& policy, bool is_parent);

  // Compares on `sequences`, or on a fixed sample of them if they are many. It
  // borrows the data.
  void UseDataset(const Dataset& data, std::vector<int64_t> sequences,
                  int64_t batch_size);
  // Or on the latest few of the batches that a live job is fed.
  void AddBatch(const Dataset& batch);
  bool has_batches() const { return !batches_.empty(); }

  // Puts both losses into `record`, if there is data and a version to compare
  // with.
  absl::Status Measure(Trainer& trainer, stored::Job& record);

 private:
  using Evaluator = std::function<absl::StatusOr<double>(
      const Dataset&, absl::Span<const int64_t>)>;

  absl::StatusOr<double> MeanLoss(const Evaluator& evaluate) const;
  // Unset if there is no version to compare with.
  absl::StatusOr<std::optional<double>> ParentLoss(Trainer& trainer,
                                                   const api::Job& job);

  const Catalog& catalog_;
  Devices& devices_;
  MemoryBudget& memory_;
  std::string ports_;  // The job's.
  std::optional<Graph> parent_;
  const Dataset* data_ = nullptr;
  std::vector<int64_t> sample_;
  std::deque<Dataset> batches_;  // Oldest first.
};

}  // namespace reflexd
