#include "core/train/trainer.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "core/base/random.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/standardizers.h"

namespace reflexd {
namespace {

// A loss this many times the first one, or times 1 if that is more, is huge. An
// outlier makes one, so only this many in a row are a divergence.
constexpr double kHugeFactor = 1e6;
constexpr int kHugeBatches = 10;

absl::Status CheckSettings(const TrainerSettings& s) {
  if (!(s.learning_rate >= 0 && s.learning_rate <= 1e30)) {
    return Invalid("the learning rate must be from 0 to 1e30, not %g",
                   s.learning_rate);
  }
  if (!(s.clip_norm >= 0))
    return Invalid("the clipping norm must be 0 or more, not %g", s.clip_norm);
  if (s.batch_size < 1 || s.window < 1 ||
      s.batch_size > (int64_t{1} << 30) / s.window) {
    return Invalid(
        "a batch must have from 1 to 2^30 rows, not %d sequences of %d steps",
        s.batch_size, s.window);
  }
  return s.optimizer.Check();
}

absl::StatusOr<std::set<std::string>> FrozenLayers(
    const Graph& graph, const std::set<std::string>& patterns) {
  std::set<std::string> names;
  for (const std::string& pattern : patterns) {
    const bool prefix = pattern.ends_with('*');
    const std::string start =
        pattern.substr(0, pattern.size() - (prefix ? 1 : 0));
    bool found = false;
    for (const Node& node : graph.nodes()) {
      if (prefix ? !node.name.starts_with(start) : node.name != start) continue;
      names.insert(node.name);
      found = true;
    }
    if (!found) {
      return Invalid(
          "there is no layer %s to freeze; `reflexctl describe` lists them",
          Quote(pattern));
    }
  }
  return names;
}

double WeightedSum(const Dataset& batch, const Tensor& losses) {
  double sum = 0;
  for (size_t i = 0; i < losses.values.size(); ++i) {
    if (batch.weights()[i] > 0)
      sum += double{batch.weights()[i]} * losses.values[i];
  }
  return sum;
}

}  // namespace

double TrainerSettings::RateAt(int64_t steps_done) const {
  if (steps_done < warmup_steps) {
    return learning_rate * static_cast<double>(steps_done + 1) /
           static_cast<double>(warmup_steps);
  }
  if (cosine_steps <= warmup_steps) return learning_rate;
  const double share = static_cast<double>(steps_done - warmup_steps) /
                       static_cast<double>(cosine_steps - warmup_steps);
  return learning_rate *
         (1 + std::cos(std::numbers::pi * std::min(share, 1.0))) / 2;
}

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(
    Backend& backend, Graph graph, const TrainerSettings& settings) {
  RETURN_IF_ERROR(CheckSettings(settings));
  std::unique_ptr<Trainer> trainer(new Trainer(settings));
  RETURN_IF_ERROR(trainer->Initialize(backend, std::move(graph)));
  return trainer;
}

absl::Status Trainer::Initialize(Backend& backend, Graph graph) {
  ASSIGN_OR_RETURN(auto targets, settings_.loss.TargetsOf(graph));
  for (const State& state : graph.states())
    state_shapes_.push_back(state.initial->shape);
  // The optimizer's, and the copies in a TrainerState and its file.
  const int64_t parameters = graph.ParameterCount();
  bytes_ =
      Optimizer::BytesFor(parameters) + 6 * parameters * int64_t{sizeof(float)};
  BackpropOptions options{
      .capacity = settings_.batch_size * settings_.window,
      .training = true,
      .state_gradients = settings_.train_initial_state,
      .max_bytes = std::max<int64_t>(settings_.max_bytes - bytes_, 0),
      .precision = settings_.precision,
      .objective = settings_.loss.ObjectiveFor(std::move(targets))};
  ASSIGN_OR_RETURN(options.frozen, FrozenLayers(graph, settings_.frozen));
  for (const Standardizer& standardizer : FindStandardizers(graph)) {
    const size_t i = standardizer.node;
    const Node& node = graph.nodes()[i];
    if (!settings_.accumulate_statistics || options.frozen.contains(node.name))
      continue;
    statistics_.emplace(i, Statistics::Of(node));
    // Two rows of zeros show now whether a prior count is missing.
    Moments trial(node.parameter(0).size());
    trial.count = 2;
    RETURN_IF_ERROR(Within("layer " + Quote(node.name),
                           UpdateStatistics(statistics_.at(i), trial,
                                            *settings_.accumulate_statistics,
                                            settings_.prior_count)
                               .status()));
    options.observer = [this](size_t node, absl::Span<const float> values) {
      return Observe(node, values);
    };
  }
  if (settings_.accumulate_statistics && statistics_.empty()) {
    return Invalid(
        "the model has no Standardize layer to accumulate statistics in");
  }
  ASSIGN_OR_RETURN(pass_, Backprop::Create(backend, graph, options));
  if (pass_->flat().size == 0) {
    return Invalid(
        "nothing is left to train: the model has no weights that are not "
        "frozen");
  }
  if (!pass_->has_gradients()) {
    return Invalid(
        "no gradient reaches a weight from the trained outputs, as behind an "
        "argmax or a rounding; export the model with its logits as an output");
  }
  ASSIGN_OR_RETURN(optimizer_,
                   Optimizer::Create(pass_->flat(), settings_.optimizer));

  options.max_bytes -= pass_->bytes();
  options.state_gradients = false;
  for (const Node& node : graph.nodes()) options.frozen.insert(node.name);
  ASSIGN_OR_RETURN(evaluator_,
                   Backprop::Create(backend, std::move(graph), options));
  bytes_ += pass_->bytes() + evaluator_->bytes();
  return absl::OkStatus();
}

absl::Status Trainer::Resume(const TrainerState& state) {
  absl::Span<const float> numbers = state.numbers;
  const int64_t carried = std::ssize(numbers) - optimizer_->state_size();
  const int64_t row_size = state.graph.StateSize();
  if (carried < 0 || (row_size == 0 ? carried : carried % row_size) != 0) {
    return absl::DataLossError("the optimizer's state does not fit the model");
  }
  RETURN_IF_ERROR(optimizer_->WriteState(numbers));
  numbers.remove_prefix(optimizer_->state_size());
  carried_.clear();
  for (size_t i = 0; carried > 0 && i < state_shapes_.size(); ++i) {
    Shape shape = state_shapes_[i];
    shape.insert(shape.begin(), carried / row_size);
    const int64_t size = ElementCount(shape);
    carried_.push_back({shape, {numbers.begin(), numbers.begin() + size}});
    numbers.remove_prefix(size);
  }
  steps_ = state.steps;
  updates_ = state.updates;
  first_loss_ = state.first_loss;
  resumed_loss_ = state.loss;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Trainer::Observe(
    size_t node, absl::Span<const float> values) {
  Statistics& statistics = statistics_.at(node);
  const absl::Span<const float> weights = row_weights_;
  const size_t size = values.size() / weights.size();
  Moments seen(statistics.mean.size());
  for (size_t row = 0; size % seen.mean.size() == 0 && row < weights.size();
       ++row) {
    if (weights[row] > 0) seen.Add(values.subspan(row * size, size));
  }
  if (FindNonFinite(values))
    return Diverged("a Standardize layer met a value that is not finite");
  if (seen.count >= 2) {
    // A prior count replaces the checkpoint's own, once.
    if (settings_.prior_count && steps_ == 0 && pending_batches_ == 0) {
      statistics.Reweigh(*settings_.accumulate_statistics,
                         *settings_.prior_count);
    }
    ASSIGN_OR_RETURN(
        statistics,
        UpdateStatistics(statistics, seen, *settings_.accumulate_statistics,
                         settings_.prior_count));
  }
  std::vector<float> applied = statistics.mean;
  for (const float precision : statistics.precision)
    applied.push_back(Standardize::Scale(precision));
  return applied;
}

absl::Status Trainer::Diverged(const std::string& how) const {
  return absl::OutOfRangeError(absl::StrFormat(
      "training diverged after %d steps: %s; lower the learning rate, clip the "
      "gradients, or check the data's scale",
      steps_, how));
}

absl::Status Trainer::DivergedTo(double loss) const {
  if (updates_ == 0) {
    return absl::OutOfRangeError(absl::StrFormat(
        "the loss is %g before any step; check the data's scale", loss));
  }
  return Diverged(
      absl::StrFormat("the loss went from %.3g to %.3g", first_loss_, loss));
}

bool Trainer::IsHuge(double loss) const {
  return updates_ > 0 &&
         loss > kHugeFactor * std::max(std::abs(first_loss_), 1.0);
}

absl::Status Trainer::Accumulate(Dataset batch, bool continues) {
  const double total = batch.TotalWeight();
  const Dataset& data =
      total == 0 ? batch : last_batch_.emplace(std::move(batch));
  row_weights_ = data.weights();
  if (!continues) carried_.clear();
  const uint64_t key =
      Random(settings_.seed, absl::StrFormat("%d/%d", steps_, pending_batches_))
          .Next();
  ASSIGN_OR_RETURN(std::vector<Tensor> losses,
                   pass_->Forward({data.tensors(), data.resets(), carried_, key,
                                   data.given_states()}));
  ASSIGN_OR_RETURN(carried_, pass_->FinalStates());
  if (total == 0) return absl::OkStatus();
  const double loss = WeightedSum(data, losses[0]) / total;
  huge_batches_ = IsHuge(loss) ? huge_batches_ + 1 : 0;
  if (!std::isfinite(loss) || huge_batches_ >= kHugeBatches)
    return DivergedTo(loss);
  last_loss_ = loss;
  pending_.loss += loss;
  ++pending_batches_;
  // The loss's gradient for each row's is that row's share of the weight.
  for (size_t i = 0; i < data.weights().size(); ++i) {
    losses[0].values[i] = static_cast<float>(data.weights()[i] / total);
    pending_.rows += data.weights()[i] > 0 ? 1 : 0;
  }
  return pass_->Backward(losses);
}

absl::StatusOr<Trainer::Report> Trainer::Step() {
  Report report = std::exchange(pending_, {});
  report.learning_rate = settings_.RateAt(steps_);
  if (const auto batches =
          static_cast<double>(std::exchange(pending_batches_, 0));
      batches > 0) {
    report.loss /= batches;
    ASSIGN_OR_RETURN(report.gradient_norm, optimizer_->GradientNorm());
    report.gradient_norm /= batches;
    if (!std::isfinite(report.gradient_norm))
      return Diverged("the gradient is not finite");
    const double clipped =
        settings_.clip_norm == 0
            ? 1
            : std::min(1.0,
                       settings_.clip_norm / (report.gradient_norm + 1e-6));
    if (updates_ == 0) first_loss_ = report.loss;
    RETURN_IF_ERROR(optimizer_->Update(++updates_, report.learning_rate,
                                       clipped / batches));
    RETURN_IF_ERROR(pass_->ZeroGradients());
  }
  ++steps_;
  return report;
}

absl::StatusOr<Graph> Trainer::CurrentGraph() const {
  absl::StatusOr<Graph> graph = pass_->CurrentGraph();
  for (const auto& [node, statistics] : statistics_) {
    if (graph.ok()) graph = statistics.ApplyTo(*graph, node);
  }
  if (absl::IsInvalidArgument(graph.status()))
    return Diverged(std::string(graph.status().message()));
  return graph;
}

absl::StatusOr<double> Trainer::Evaluate(const Dataset& data,
                                         absl::Span<const int64_t> sequences) {
  ASSIGN_OR_RETURN(const Graph graph, CurrentGraph());
  return Evaluate(graph, data, sequences);
}

absl::StatusOr<double> Trainer::Evaluate(const Graph& graph,
                                         const Dataset& data,
                                         absl::Span<const int64_t> sequences) {
  RETURN_IF_ERROR(evaluator_->SetValues(graph));
  double sum = 0;
  double total = 0;
  for (size_t first = 0; first < sequences.size();
       first += settings_.batch_size) {
    std::vector<Tensor> starts;
    for (int64_t step = 0; step < data.steps(); step += settings_.window) {
      const Dataset batch =
          data.Take(sequences.subspan(first, settings_.batch_size), step,
                    settings_.window);
      ASSIGN_OR_RETURN(
          const auto losses,
          evaluator_->Forward({.inputs = batch.tensors(),
                               .resets = batch.resets(),
                               .starts = starts,
                               .given_states = batch.given_states()}));
      ASSIGN_OR_RETURN(starts, evaluator_->FinalStates());
      sum += WeightedSum(batch, losses[0]);
      total += batch.TotalWeight();
    }
  }
  if (total == 0)
    return Invalid("'mask' and 'weights' leave no rows to validate on");
  if (!std::isfinite(sum)) return DivergedTo(sum);
  return sum / total;
}

absl::StatusOr<TrainerState> Trainer::Snapshot() {
  double loss = resumed_loss_;
  if (last_batch_) {
    std::vector<int64_t> all(last_batch_->sequences());
    std::iota(all.begin(), all.end(), 0);
    ASSIGN_OR_RETURN(loss, Evaluate(*last_batch_, all));
    // A step on an outlier does not make that outlier's loss worse.
    if (IsHuge(loss) && loss > 2 * last_loss_) return DivergedTo(loss);
  }
  ASSIGN_OR_RETURN(Graph graph, CurrentGraph());
  TrainerState state{
      std::move(graph), std::vector<float>(optimizer_->state_size()),
      steps_,           updates_,
      first_loss_,      loss};
  RETURN_IF_ERROR(optimizer_->ReadState(absl::MakeSpan(state.numbers)));
  for (const Tensor& tensor : carried_) {
    state.numbers.insert(state.numbers.end(), tensor.values.begin(),
                         tensor.values.end());
  }
  return state;
}

}  // namespace reflexd
