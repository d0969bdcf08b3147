#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/layers/statistics.h"
#include "core/train/dataset.h"
#include "core/train/optimizer.h"

namespace reflexd {

struct TrainerSettings {
  Loss loss;
  OptimizerSettings optimizer;
  double learning_rate = 1e-3;
  // The rate rises in a line over these steps, and then follows a cosine down
  // to 0 at step `cosine_steps`, if that is not 0.
  int64_t warmup_steps = 0;
  int64_t cosine_steps = 0;
  double clip_norm = 0;  // 0 for none.

  // The largest batch: its sequences, and their steps.
  int64_t batch_size = 32;
  int64_t window = 1;

  // Layers' names. One that ends in '*' stands for all that start so.
  std::set<std::string> frozen;
  bool train_initial_state = false;
  // If set, each batch updates the Standardize layers before they apply to it.
  std::optional<UpdateRule> accumulate_statistics;
  std::optional<double> prior_count;

  uint64_t seed = 0;
  Precision precision = Precision::kFp32;
  int64_t max_bytes = int64_t{1} << 34;

  // For the step after `steps_done`.
  double RateAt(int64_t steps_done) const;
};

// All that a trainer needs to go on, bit for bit, from between two steps.
struct TrainerState {
  Graph graph;
  // The optimizer's state, and then the model's between two windows.
  std::vector<float> numbers;
  int64_t steps = 0;
  int64_t updates = 0;  // Steps in which some row had weight.
  double first_loss = 0;
  double loss = 0;  // Of these weights, on the last batch that counted.
};

// Takes optimizer steps on its own copy of a model. OUT_OF_RANGE means that it
// has diverged, and is of no further use. For one thread at a time; it must not
// outlive the backend.
class Trainer {
 public:
  struct Report {
    double loss = 0;           // The mean of its batches' weighted means.
    double gradient_norm = 0;  // Before clipping.
    double learning_rate = 0;
    int64_t rows = 0;
  };

  static absl::StatusOr<std::unique_ptr<Trainer>> Create(
      Backend& backend, Graph graph, const TrainerSettings& settings);
  // For a trainer that was created with `state.graph` and the same settings.
  absl::Status Resume(const TrainerState& state);

  // Adds a batch, which Dataset::Take made, to the next step. If it `continues`
  // the last one, the model's state carries over, but no gradient.
  absl::Status Accumulate(Dataset batch, bool continues);
  absl::StatusOr<Report> Step();
  // Of the batches since the last step, summed.
  absl::StatusOr<std::map<std::string, Tensor>> Gradients() const {
    return pass_->Gradients();
  }
  double summed_loss() const { return pending_.loss; }

  // The weighted mean loss of the model as it would be served.
  absl::StatusOr<double> Evaluate(const Dataset& data,
                                  absl::Span<const int64_t> sequences);
  // The same for other weights of this model, such as those that it began with.
  absl::StatusOr<double> Evaluate(const Graph& graph, const Dataset& data,
                                  absl::Span<const int64_t> sequences);
  // It checks that the latest step has not ruined the weights.
  absl::StatusOr<TrainerState> Snapshot();

  const TrainerSettings& settings() const { return settings_; }
  int64_t steps() const { return steps_; }
  int64_t fewest_rows() const { return pass_->fewest_rows(); }
  int64_t bytes() const { return bytes_; }

 private:
  explicit Trainer(TrainerSettings settings) : settings_(std::move(settings)) {}

  absl::Status Initialize(Backend& backend, Graph graph);
  absl::StatusOr<std::vector<float>> Observe(size_t node,
                                             absl::Span<const float> values);
  absl::StatusOr<Graph> CurrentGraph() const;
  bool IsHuge(double loss) const;
  absl::Status DivergedTo(double loss) const;
  absl::Status Diverged(const std::string& how) const;

  const TrainerSettings settings_;
  std::unique_ptr<Backprop> pass_;
  std::unique_ptr<Backprop> evaluator_;
  std::unique_ptr<Optimizer> optimizer_;
  std::map<size_t, Statistics> statistics_;  // By node, while they accumulate.
  std::vector<Shape> state_shapes_;
  int64_t bytes_ = 0;

  int64_t steps_ = 0;
  int64_t updates_ = 0;
  double first_loss_ = 0;
  double last_loss_ = 0;
  double resumed_loss_ = 0;
  int huge_batches_ = 0;  // In a row.
  std::vector<Tensor> carried_;
  std::optional<Dataset> last_batch_;    // In which some row had weight.
  absl::Span<const float> row_weights_;  // Only during Accumulate.
  Report pending_;                       // Its loss is still a sum.
  int64_t pending_batches_ = 0;
};

}  // namespace reflexd
