#include "core/learn/ppo_actor.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/learn/ppo_graphs.h"

namespace reflexd::learn {
namespace {

constexpr int32_t kNone = Rollout::kNone;
// A row whose probability has grown more than e^3 times gives no gradient, as
// one such row could outweigh the rest of its batch.
constexpr float kMostLogRatio = 3;
constexpr float kLeastLogRatio = -20;
// The most that a row of older weights may count for.
constexpr float kMostImportance = 2;
constexpr int64_t kReplaySteps = 32;

absl::Status CheckGradients(Backend& backend, const Graph& graph,
                            const std::string& sample,
                            BackpropOptions options) {
  options.capacity = 1;
  const bool has_stddevs =
      std::ranges::count(graph.nodes(), sample, &Node::name) > 0;
  if (has_stddevs) options.frozen.insert(sample);
  ASSIGN_OR_RETURN(const std::unique_ptr<Backprop> pass,
                   Backprop::Create(backend, graph, options));
  if (pass->has_gradients()) return absl::OkStatus();
  return Invalid(
      "no gradient leads from the action to a weight that is not frozen; the "
      "policy needs a layer with weights, and no rounding or argmax between "
      "that and a continuous action");
}

}  // namespace

PpoActor::PpoActor(const Graph& policy, Graph replay_graph,
                   Graph training_graph, Network network)
    : replay_graph_(std::move(replay_graph)),
      training_graph_(std::move(training_graph)),
      remembers_sample_(RemembersSample(policy)),
      network_(std::move(network)),
      distribution_(policy, SampleOf(policy)),
      choices_(distribution_.size()),
      inputs_(PortBatch::OfInputs(training_graph_)),
      starts_(PortBatch::OfStates(training_graph_)) {
  if (!distribution_.is_categorical())
    log_stddevs_size_ =
        training_graph_.size(training_graph_.outputs()[1].value);
}

absl::StatusOr<std::unique_ptr<PpoActor>> PpoActor::Create(
    Backend& backend, const Graph& policy, const std::vector<ValueId>& shown,
    BackpropOptions options, const OptimizerSettings& adam) {
  ASSIGN_OR_RETURN(Graph replay_graph, ReplayGraph(policy, shown));
  ASSIGN_OR_RETURN(Graph training_graph, TrainingGraph(policy));
  // Layers behind the sample, or beside the action, are in neither graph.
  std::erase_if(options.frozen, [&](const std::string& name) {
    return std::ranges::count(policy.nodes(), name, &Node::name) > 0 &&
           std::ranges::count(training_graph.nodes(), name, &Node::name) == 0;
  });
  RETURN_IF_ERROR(
      CheckGradients(backend, training_graph, SampleOf(policy).name, options));
  ASSIGN_OR_RETURN(Network network,
                   Network::Create(backend, training_graph, options, adam));
  options.max_bytes = std::max<int64_t>(options.max_bytes - network.bytes(), 0);
  std::unique_ptr<PpoActor> actor(new PpoActor(
      policy, replay_graph, std::move(training_graph), std::move(network)));
  actor->capacity_ = options.capacity;
  options.frozen.clear();
  for (const Node& node : replay_graph.nodes())
    options.frozen.insert(node.name);
  ASSIGN_OR_RETURN(actor->replay_,
                   Backprop::Create(backend, std::move(replay_graph), options));
  return actor;
}

int64_t PpoActor::bytes() const {
  int64_t floats = 3 * distribution_.size() + replay_graph_.StateSize() + 1;
  for (const auto* ports :
       {&replay_graph_.inputs(), &replay_graph_.outputs()}) {
    for (const Port& port : *ports) floats += replay_graph_.size(port.value);
  }
  // Each Backprop has a graph, whose first weights stay on the host.
  floats = floats * capacity_ + replay_graph_.ParameterCount() +
           training_graph_.ParameterCount();
  return network_.bytes() + replay_->bytes() + int64_t{sizeof(float)} * floats;
}

absl::StatusOr<std::vector<Tensor>> PpoActor::Run(
    Backprop& pass, const Rollout& rollout, absl::Span<const Stretch> batch) {
  GiveWay();
  const int64_t rows = std::ssize(batch);
  const int64_t steps = std::ranges::max(batch, {}, &Stretch::steps).steps;
  inputs_.Resize({steps, rows});
  starts_.Resize({rows});
  places_.resize(steps * rows);
  for (int64_t column = 0; column < rows; ++column) {
    int32_t row = batch[column].first;
    starts_.Put(column, rollout.states[row]);
    for (int64_t step = 0; step < steps; ++step) {
      // Padding repeats the last row, since zeros may be no valid observation.
      const bool pads = step >= batch[column].steps;
      if (step > 0 && !pads) row = rollout.rows[row].next;
      const int64_t place = step * rows + column;
      places_[place] = pads ? kNone : row;
      inputs_.Put(place, rollout.observations[row]);
      if (remembers_sample_)
        inputs_.Put(place, choices_[row], inputs_.tensors().size() - 1);
    }
  }
  return pass.Forward(
      {.inputs = inputs_.tensors(), .starts = starts_.tensors()});
}

void PpoActor::Select(const std::vector<Tensor>& outputs, size_t place) {
  absl::Span<const float> log_stddevs;
  if (log_stddevs_size_ > 0) {
    log_stddevs = {&outputs[1].values[place * log_stddevs_size_],
                   log_stddevs_size_};
  }
  distribution_.Set(&outputs[0].values[place * distribution_.size()],
                    log_stddevs);
}

void PpoActor::CopyOut(const std::vector<Tensor>& outputs, size_t first,
                       size_t end, size_t place, float* to) const {
  for (size_t i = first; i < end; ++i) {
    const size_t size = outputs[i].values.size() / places_.size();
    to = std::copy_n(&outputs[i].values[place * size], size, to);
  }
}

absl::Status PpoActor::Load(const Graph& policy) {
  ASSIGN_OR_RETURN(const Graph graph, WithWeightsOf(policy, replay_graph_));
  return replay_->SetValues(graph);
}

absl::Status PpoActor::Replay(const Graph& policy, uint64_t revision,
                              Rollout& rollout) {
  std::vector<Rollout::Row>& rows = rollout.rows;
  choices_.Resize(rollout.size());
  const auto is_ours = [&](int32_t row) {
    return row != kNone && rows[row].is_step && rows[row].revision == revision;
  };
  std::vector<int32_t> ready;  // Rows whose state is known, yet to be run.
  for (int32_t row = 0; row < rollout.size(); ++row) {
    if (!is_ours(row)) continue;
    distribution_.DrawNoise(rows[row].step_key, choices_[row]);
    if (rows[row].has_state) ready.push_back(row);
  }
  if (ready.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(Load(policy));

  std::vector<Stretch> batch;
  while (!ready.empty()) {
    batch.clear();
    int64_t longest = 1;
    while (!ready.empty()) {
      Stretch stretch{ready.back()};
      for (int32_t row = rows[stretch.first].next;
           is_ours(row) && !rows[row].has_state &&
           stretch.steps < std::min(kReplaySteps, capacity_);
           row = rows[row].next) {
        ++stretch.steps;
      }
      longest = std::max<int64_t>(longest, stretch.steps);
      if (longest * (std::ssize(batch) + 1) > capacity_) break;
      batch.push_back(stretch);
      ready.pop_back();
    }
    ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                     Run(*replay_, rollout, batch));
    for (size_t place = 0; place < places_.size(); ++place) {
      const int32_t row = places_[place];
      if (row == kNone) continue;
      Select(outputs, place);
      distribution_.Choose(choices_[row]);
      rows[row].acting_log_probability =
          distribution_.LogProbability(choices_[row]);
      const int32_t next = rows[row].next;
      if (next == kNone || rows[next].has_state) continue;
      CopyOut(outputs, outputs.size() - replay_graph_.states().size(),
              outputs.size(), place, rollout.states[next].data());
      rows[next].has_state = true;
      const size_t later = place + batch.size();
      if (is_ours(next) && (later >= places_.size() || places_[later] == kNone))
        ready.push_back(next);
    }
  }
  return absl::OkStatus();
}

absl::Status PpoActor::Review(const Graph& policy, Rollout& rollout,
                              Lines& features) {
  RETURN_IF_ERROR(Load(policy));
  ASSIGN_OR_RETURN(const Graph graph, WithWeightsOf(policy, training_graph_));
  RETURN_IF_ERROR(network_.pass().SetValues(graph));
  features.Resize(rollout.size());
  std::vector<Stretch> batch;
  for (int32_t row = 0; row < rollout.size();) {
    batch.clear();
    while (row < rollout.size() && std::ssize(batch) < capacity_)
      batch.push_back({row++});
    ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                     Run(*replay_, rollout, batch));
    for (size_t place = 0; place < places_.size(); ++place) {
      CopyOut(outputs, training_graph_.outputs().size(),
              outputs.size() - replay_graph_.states().size(), place,
              features[places_[place]].data());
      Rollout::Row& step = rollout.rows[places_[place]];
      if (!step.learns) continue;
      Select(outputs, place);
      step.first_log_probability =
          distribution_.LogProbability(choices_[places_[place]]);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<PpoActor::Losses> PpoActor::Measure(
    const Rollout& rollout, absl::Span<const Stretch> batch, double clip_range,
    double entropy_weight) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                   Run(network_.pass(), rollout, batch));
  gradients_.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    gradients_[i].shape = outputs[i].shape;
    gradients_[i].values.assign(outputs[i].values.size(), 0);
  }
  const float share =
      1 / static_cast<float>(std::ssize(places_) -
                             std::ranges::count(places_, kNone));
  const auto range = static_cast<float>(clip_range);
  Losses losses;
  for (size_t place = 0; place < places_.size(); ++place) {
    if (places_[place] == kNone) continue;
    const Rollout::Row& row = rollout.rows[places_[place]];
    const absl::Span<const float> choice = choices_[places_[place]];
    Select(outputs, place);
    const float change =
        distribution_.LogProbability(choice) - row.first_log_probability;
    const float log_ratio = std::clamp(change, kLeastLogRatio, kMostLogRatio);
    const float ratio = std::exp(log_ratio);
    // The clip is around the round's first policy and not the acting one, so a
    // row that lags is still of use (Hilton, Cobbe and Schulman, 2022).
    const float advantage =
        row.advantage * std::min(std::exp(row.first_log_probability -
                                          row.acting_log_probability),
                                 kMostImportance);
    const float gain = advantage * ratio;
    const float clipped = advantage * std::clamp(ratio, 1 - range, 1 + range);
    const bool pulls = gain <= clipped && change == log_ratio;
    losses.policy -= share * std::min(gain, clipped);
    losses.entropy += share * distribution_.entropy();
    losses.divergence += share * (ratio - 1 - log_ratio);
    distribution_.AddGradient(
        choice, pulls ? -share * gain : 0,
        -share * static_cast<float>(entropy_weight),
        &gradients_[0].values[place * choice.size()],
        gradients_.back().values.data() + place * log_stddevs_size_);
  }
  if (!std::isfinite(losses.policy + losses.entropy + losses.divergence))
    return Diverged("the policy's output is not finite");
  return losses;
}

absl::StatusOr<double> PpoActor::Step(double learning_rate, double clip_norm) {
  RETURN_IF_ERROR(network_.pass().Backward(gradients_));
  return network_.Step(learning_rate, clip_norm);
}

absl::StatusOr<Graph> PpoActor::Trained(const Graph& policy) const {
  ASSIGN_OR_RETURN(const Graph graph, network_.CurrentGraph());
  return WithTrainedWeightsOf(graph, policy);
}

}  // namespace reflexd::learn
