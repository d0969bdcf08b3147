#include "server/training/parent_comparison.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/base/random.h"
#include "core/base/status.h"
#include "server/training/training_settings.h"

namespace reflexd {
namespace {

// These bound what a comparison costs a job that publishes often.
constexpr int64_t kBatchesSampled = 256;
constexpr size_t kFedBatchesKept = 16;
constexpr int64_t kFedValuesKept = 4 << 20;

constexpr double kUnknownLoss = std::numeric_limits<double>::quiet_NaN();

std::string PortsOf(const Graph& graph) {
  return PortsText(graph, graph.inputs()) + PortsText(graph, graph.outputs());
}

int64_t ValueCount(const std::deque<Dataset>& batches) {
  int64_t count = 0;
  for (const Dataset& batch : batches) {
    count += batch.state_values();
    for (const Tensor& tensor : batch.tensors())
      count += std::ssize(tensor.values);
  }
  return count;
}

bool HasWeight(const Dataset& data, int64_t sequence) {
  for (int64_t step = 0; step < data.steps(); ++step) {
    if (data.weights()[step * data.sequences() + sequence] > 0) return true;
  }
  return false;
}

// A loss that is not finite is the worst, and no reason to end the job.
absl::StatusOr<double> InfiniteIfDiverged(absl::StatusOr<double> loss) {
  if (!absl::IsOutOfRange(loss.status())) return loss;
  return std::numeric_limits<double>::infinity();
}

}  // namespace

bool ParentComparison::IsWanted(const api::Job& job) {
  const api::PublishPolicy& policy = job.settings().publish();
  return job.settings().has_publish() && !policy.hold() &&
         !policy.allow_worse();
}

std::string ParentComparison::Verdict(const stored::Job& record) {
  constexpr double kRoundingError = 1e-6;
  const double parent = record.parent_loss();
  if (!record.has_parent_loss() ||
      record.compared_loss() <= parent + kRoundingError * std::abs(parent))
    return "";
  if (std::isnan(parent)) {
    return "it could not be compared with the active version on the job's data "
           "(--allow-worse skips that)";
  }
  return absl::StrFormat(
      "it is worse than %s: its loss on the job's data is %.6g, against %.6g "
      "(--allow-worse accepts that)",
      record.job().parent_version() != 0 ? "its parent" : "the active version",
      record.compared_loss(), parent);
}

void ParentComparison::StartFrom(const Graph& policy, bool is_parent) {
  ports_ = PortsOf(policy);
  if (is_parent) parent_ = policy;
}

void ParentComparison::UseDataset(const Dataset& data,
                                  std::vector<int64_t> sequences,
                                  int64_t batch_size) {
  std::erase_if(sequences,
                [&](int64_t sequence) { return !HasWeight(data, sequence); });
  if (const int64_t most = kBatchesSampled * batch_size;
      std::ssize(sequences) > most) {
    // A resumed job draws the same sample, so its stored parent's loss holds.
    Random random(0);
    for (int64_t i = 0; i < most; ++i) {
      std::swap(sequences[i],
                sequences[i + random.Below(std::ssize(sequences) - i)]);
    }
    sequences.resize(most);
    sequences.shrink_to_fit();
  }
  data_ = &data;
  sample_ = std::move(sequences);
}

void ParentComparison::AddBatch(const Dataset& batch) {
  if (batch.TotalWeight() == 0) return;
  batches_.push_back(batch);
  while (batches_.size() > kFedBatchesKept ||
         (batches_.size() > 1 && ValueCount(batches_) > kFedValuesKept))
    batches_.pop_front();
}

absl::Status ParentComparison::Measure(Trainer& trainer, stored::Job& record) {
  if (sample_.empty() && batches_.empty()) return absl::OkStatus();
  // The parent's loss on a dataset never changes.
  if (has_batches() || !record.has_parent_loss() ||
      std::isnan(record.parent_loss())) {
    ASSIGN_OR_RETURN(const std::optional<double> parent_loss,
                     ParentLoss(trainer, record.job()));
    record.clear_parent_loss();
    if (!parent_loss) return absl::OkStatus();
    record.set_parent_loss(*parent_loss);
  }
  ASSIGN_OR_RETURN(const double loss,
                   MeanLoss([&](const Dataset& data, auto sequences) {
                     return trainer.Evaluate(data, sequences);
                   }));
  record.set_compared_loss(loss);
  return absl::OkStatus();
}

absl::StatusOr<double> ParentComparison::MeanLoss(
    const Evaluator& evaluate) const {
  if (batches_.empty()) return InfiniteIfDiverged(evaluate(*data_, sample_));
  double sum = 0;
  double weight = 0;
  for (const Dataset& batch : batches_) {
    std::vector<int64_t> all(batch.sequences());
    std::iota(all.begin(), all.end(), 0);
    ASSIGN_OR_RETURN(const double loss,
                     InfiniteIfDiverged(evaluate(batch, all)));
    sum += loss * batch.TotalWeight();
    weight += batch.TotalWeight();
  }
  return sum / weight;
}

absl::StatusOr<std::optional<double>> ParentComparison::ParentLoss(
    Trainer& trainer, const api::Job& job) {
  const auto model = catalog_.StateOrBlank(job.model());
  if (const auto kept = model->versions.find(job.parent_version());
      !parent_ && kept != model->versions.end())
    parent_ = kept->second->revision->graph;
  const auto with_our_layers = [&](const Graph& graph) {
    return MeanLoss([&](const Dataset& data, auto sequences) {
      return trainer.Evaluate(graph, data, sequences);
    });
  };
  if (parent_) return with_our_layers(*parent_);

  if (!model->exists()) return std::nullopt;
  ASSIGN_OR_RETURN(const KeptVersion* active, model->Find(0));
  const Graph& graph = active->revision->graph;
  if (active->record.provenance().job() == job.id())
    return with_our_layers(graph);
  // A version with other ports is held for that reason.
  if (PortsOf(graph) != ports_) return std::nullopt;
  // Its layers may be other ones, so it needs a trainer of its own.
  const TrainerSettings& ours = trainer.settings();
  const TrainerSettings settings{.loss = ours.loss,
                                 .batch_size = ours.batch_size,
                                 .window = ours.window,
                                 .precision = ours.precision};
  ASSIGN_OR_RETURN(
      Backend * backend,
      TrainingBackend(devices_, job.settings(), active->loaded->plan(),
                      ours.batch_size * ours.window));
  MemoryBudget::Share share(memory_);
  const auto other = TrainerWithin(share, *backend, graph, settings);
  if (!other.ok()) return kUnknownLoss;
  return MeanLoss([&](const Dataset& data, auto sequences) {
           return (*other)->Evaluate(data, sequences);
         })
      .value_or(kUnknownLoss);
}

}  // namespace reflexd
