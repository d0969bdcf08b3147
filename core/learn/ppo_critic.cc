#include "core/learn/ppo_critic.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/layers/combination.h"
#include "core/learn/graph_queries.h"
#include "core/learn/mlp.h"
#include "core/learn/ppo_graphs.h"

namespace reflexd::learn {
namespace {

// A larger input, such as an image, is read through the policy's features.
constexpr int64_t kLargestDirectInput = 1024;
// The scale of returns is a mean over about this many rounds.
constexpr int64_t kScaleMemory = 20;

// The values of the policy that are a kept critic's inputs, or none.
std::vector<ValueId> InputsFor(const Graph& critic, const Graph& policy) {
  std::vector<ValueId> values;
  const auto fits = [&](const Port& port, ValueId value) {
    return critic.shape(port.value) == policy.shape(value);
  };
  if (critic.inputs().size() == 1) {
    const Port& port = critic.inputs()[0];
    if (policy.inputs().size() == 1 && fits(port, policy.inputs()[0].value))
      return {policy.inputs()[0].value};
    // A robot's description computes the observation from the sensors.
    const auto first =
        std::ranges::find_if(policy.nodes(), [](const Node& node) {
          return !node.inputs.empty() &&
                 (IsTrained(node) || node.layer->type() == Standardize::kType);
        });
    if (first != policy.nodes().end() && fits(port, first->inputs[0]))
      return {first->inputs[0]};
    return {};
  }
  for (const Port& port : critic.inputs()) {
    const auto own = std::ranges::find(policy.inputs(), port.name, &Port::name);
    if (own == policy.inputs().end() || !fits(port, own->value)) return {};
    values.push_back(own->value);
  }
  return values;
}

const char* FlawOf(const Graph& critic, const Graph& policy) {
  if (critic.outputs().size() != 1 || critic.outputs()[0].name == "q" ||
      critic.size(critic.outputs()[0].value) != 1)
    return "is no function of the observation alone";
  if (!critic.states().empty()) return "has a memory of its own";
  if (InputsFor(critic, policy).empty())
    return "reads something that the policy does not see";
  return nullptr;
}

// The last dense layer before the sample, or null.
const Node* LastDenseLayer(const Graph& policy) {
  std::vector<bool> needed(policy.values().size());
  needed[SampleOf(policy).inputs[0]] = true;
  for (auto node = policy.nodes().rbegin(); node != policy.nodes().rend();
       ++node) {
    if (!needed[node->outputs[0]]) continue;
    if (node->layer->type() == Combination::kType) return &*node;
    for (const ValueId input : node->inputs) needed[input] = true;
  }
  return nullptr;
}

// Like the policy's dense layers, within what a value function needs.
std::vector<int64_t> HiddenSizesFor(const Graph& policy) {
  int64_t widest = 64;
  for (const Node& node : policy.nodes()) {
    if (node.layer->type() == Combination::kType)
      widest = std::max(widest, policy.shape(node.outputs[0]).back());
  }
  widest = std::min<int64_t>(widest, 256);
  return {widest, widest};
}

}  // namespace

absl::StatusOr<CriticDesign> DesignCritic(const Graph& policy,
                                          const std::optional<Graph>& kept,
                                          uint64_t seed) {
  std::vector<std::string> notices;
  if (kept) {
    const char* const flaw = FlawOf(*kept, policy);
    if (flaw == nullptr)
      return CriticDesign{*kept, true, InputsFor(*kept, policy)};
    notices.push_back(absl::StrFormat(
        "The trainer's critic %s, so a new one is learned.", flaw));
  }
  std::vector<ValueId> shown;
  int64_t size = 0;
  for (const Port& port : policy.inputs()) {
    if (policy.size(port.value) > kLargestDirectInput) continue;
    shown.push_back(port.value);
    size += policy.size(port.value);
  }
  const bool sees_all = shown.size() == policy.inputs().size();
  // A policy's memory holds little at first, while changes show speeds at once.
  const bool reads_changes = sees_all && !policy.states().empty();
  if (reads_changes) size *= 2;
  if (!sees_all || !policy.states().empty()) {
    const Node* const last = LastDenseLayer(policy);
    shown.push_back((last ? *last : SampleOf(policy)).inputs[0]);
    size += policy.size(shown.back());
  }
  GraphDraft draft{.inputs = {{"features", {size}}}};
  draft.outputs = {{"value", AddMlp(draft, "critic", "features",
                                    {.inputs = size,
                                     .hidden = HiddenSizesFor(policy),
                                     .outputs = 1,
                                     .activation = "relu",
                                     .output_gain = 0.1,
                                     .seed = seed})}};
  ASSIGN_OR_RETURN(Graph graph, draft.Build());
  return CriticDesign{std::move(graph), false, std::move(shown), reads_changes,
                      std::move(notices)};
}

// Returns that barely vary must not magnify the network's own errors.
double PpoCritic::Scale::Deviation() const {
  return std::max({std::sqrt(variance), 0.01 * std::abs(mean), 1e-20});
}

PpoCritic::PpoCritic(const CriticDesign& design, Network network,
                     int64_t capacity)
    : network_(std::move(network)),
      capacity_(capacity),
      is_kept_(design.is_kept),
      inputs_(PortBatch::OfInputs(design.graph)) {
  const int64_t size = ObservationSize(design.graph);
  features_ = Lines(size);
  normalizer_ = RunningNormalizer(is_kept_ ? 0 : size);
  bytes_ = network_.bytes() +
           int64_t{sizeof(float)} *
               ((size + 2) * capacity + design.graph.ParameterCount());
  // A new network's first outputs mean nothing.
  if (!is_kept_) returns_.variance = 0;
}

absl::StatusOr<std::unique_ptr<PpoCritic>> PpoCritic::Create(
    Backend& backend, const CriticDesign& design,
    const BackpropOptions& options, const OptimizerSettings& adam) {
  ASSIGN_OR_RETURN(Network network,
                   Network::Create(backend, design.graph, options, adam));
  return std::unique_ptr<PpoCritic>(
      new PpoCritic(design, std::move(network), options.capacity));
}

void PpoCritic::Reserve(int64_t rows) {
  features_.Reserve(rows);
  targets_.reserve(rows);
}

void PpoCritic::Prepare(const Rollout& rollout) {
  if (is_kept_) return;
  for (int64_t row = 0; row < rollout.size(); ++row) {
    if (row % 256 == 0) GiveWay();
    std::ranges::copy(rollout.changes[row],
                      features_[row].end() - rollout.changes.width());
    if (rollout.rows[row].learns) normalizer_.Add(features_[row]);
  }
  normalizer_.Refresh();
  normalizer_.Apply(features_.all(), features_.all().data());
}

absl::StatusOr<std::vector<Tensor>> PpoCritic::Run(
    absl::Span<const int32_t> rows) {
  GiveWay();
  inputs_.Resize({1, std::ssize(rows)});
  for (int64_t place = 0; place < std::ssize(rows); ++place)
    inputs_.Put(place, features_[rows[place]]);
  return network_.pass().Forward({.inputs = inputs_.tensors()});
}

absl::Status PpoCritic::Evaluate(Rollout& rollout) {
  std::vector<int32_t> rows;
  for (int64_t first = 0; first < rollout.size(); first += capacity_) {
    rows.resize(std::min(capacity_, rollout.size() - first));
    std::iota(rows.begin(), rows.end(), static_cast<int32_t>(first));
    ASSIGN_OR_RETURN(const std::vector<Tensor> outputs, Run(rows));
    for (size_t place = 0; place < rows.size(); ++place)
      rollout.rows[rows[place]].value = outputs[0].values[place];
  }
  return absl::OkStatus();
}

absl::Status PpoCritic::Estimate(Rollout& rollout, double gamma, double lambda,
                                 bool anew) {
  const auto scale_of = [&](auto number) {
    Moments moments(1);
    for (const Rollout::Row& row : rollout.rows) {
      if (row.learns) moments.Add({number(row)});
    }
    return Scale{moments.mean[0], moments.squares[0] / moments.count};
  };
  RETURN_IF_ERROR(Evaluate(rollout));
  if (is_kept_ && estimates_ == 0) {
    returns_ = outputs_ =
        scale_of([](const Rollout::Row& row) { return row.value; });
  }
  const double gain = returns_.Deviation() / outputs_.Deviation();
  for (Rollout::Row& row : rollout.rows) {
    row.value =
        static_cast<float>(returns_.mean + gain * (row.value - outputs_.mean));
  }
  EstimateAdvantages(gamma, lambda, absl::MakeSpan(rollout.rows));

  const auto return_of = [](const Rollout::Row& row) {
    return row.value + row.advantage;
  };
  const Scale latest = scale_of(return_of);
  if (!std::isfinite(latest.mean + latest.variance))
    return Diverged("the critic's values are not finite");
  estimates_ = anew ? 1 : std::min(estimates_ + 1, kScaleMemory);
  const double share = 1 / static_cast<double>(estimates_);
  const double shift = latest.mean - returns_.mean;
  returns_.mean += share * shift;
  returns_.variance =
      (1 - share) * (returns_.variance + share * shift * shift) +
      share * latest.variance;
  const double inverse = outputs_.Deviation() / returns_.Deviation();
  targets_.clear();
  for (const Rollout::Row& row : rollout.rows) {
    targets_.push_back(static_cast<float>(
        outputs_.mean + inverse * (return_of(row) - returns_.mean)));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> PpoCritic::Step(absl::Span<const int32_t> rows,
                                       double learning_rate, double clip_norm) {
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs, Run(rows));
  const auto weight =
      static_cast<float>(1 / (std::pow(outputs_.Deviation(), 2) *
                              static_cast<double>(rows.size())));
  double loss = 0;
  for (size_t place = 0; place < rows.size(); ++place) {
    float& output = outputs[0].values[place];
    const float error = output - targets_[rows[place]];
    loss += weight * error * error;
    output = 2 * weight * error;  // It is now the gradient.
  }
  RETURN_IF_ERROR(network_.pass().Backward(outputs));
  RETURN_IF_ERROR(network_.Step(learning_rate, clip_norm).status());
  return loss;
}

absl::Status PpoCritic::Save(NumberWriter& writer) const {
  for (const Scale& scale : {returns_, outputs_}) {
    writer.Real(scale.mean);
    writer.Real(scale.variance);
  }
  writer.Whole(estimates_);
  normalizer_.Save(writer);
  return network_.Save(writer, /*with_weights=*/true);
}

absl::Status PpoCritic::Restore(NumberReader& reader) {
  for (Scale* scale : {&returns_, &outputs_})
    *scale = {reader.Real(), std::max(reader.Real(), 0.0)};
  estimates_ =
      static_cast<int64_t>(std::min<uint64_t>(reader.Whole(), kScaleMemory));
  normalizer_.Restore(reader);
  return network_.Restore(reader, /*with_weights=*/true);
}

}  // namespace reflexd::learn
