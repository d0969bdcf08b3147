#include "core/learn/ppo_policy.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/bound.h"
#include "core/layers/noise.h"
#include "core/layers/registry.h"
#include "core/layers/sample.h"
#include "core/layers/sample_and_squash.h"
#include "core/learn/graph_queries.h"
#include "core/learn/head.h"
#include "core/learn/mlp.h"
#include "core/learn/untrained.h"

namespace reflexd::learn {
namespace {

// The first stddev, as a share of half the action's range.
constexpr double kUntrainedNoise = 0.6;
constexpr double kTrainedNoise = 0.15;

Tensor Row(std::vector<float> values) {
  return {{std::ssize(values)}, std::move(values)};
}

std::string Reshaped(GraphDraft& draft, const std::string& value,
                     const Shape& from, const Shape& to) {
  if (from == to) return value;
  return AddLayer(draft, value + "_reshaped", "reshape", ShapeOptions(to),
                  {value});
}

// Whatever read `from` reads `to`, apart from the layers from number
// `first_new` on, which compute `to`.
void Replace(GraphDraft& draft, size_t first_new, const std::string& from,
             const std::string& to) {
  const std::vector<GraphDraft::Part> added(
      draft.layers.begin() + static_cast<int64_t>(first_new),
      draft.layers.end());
  draft.Redirect(from, to);
  for (size_t i = 0; i < added.size(); ++i)
    draft.layers[first_new + i].inputs = added[i].inputs;
}

absl::Status Silence(const Graph& graph, const Node& node, GraphDraft& draft) {
  if (static_cast<const Noise&>(*node.layer).always()) {
    return Invalid(
        "the policy starts from the noise of layer %s, so its actions have no "
        "probability that PPO can compute; learn a residual on it, with "
        "--algorithm sac --residual X",
        Quote(node.name));
  }
  ReplaceByMedian(graph, node, draft);
  return absl::OkStatus();
}

// Leaves Sample as the only kind of layer that draws.
absl::StatusOr<Graph> WithPlainSampling(const Graph& graph) {
  GraphDraft draft = GraphDraft::Of(graph);
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() == Noise::kType)
      RETURN_IF_ERROR(Silence(graph, node, draft));
    if (node.layer->type() != SampleAndSquash::kType) continue;
    const int64_t count = graph.shape(node.outputs[0]).back();
    const auto half = [&](const char* suffix, int64_t start) {
      return AddLayer(draft, node.name + suffix, "slice",
                      SliceOptions(start, count),
                      {NameOf(graph, node.inputs[0])});
    };
    std::vector<std::string> halves = {half("_means", 0),
                                       half("_log_stddevs", count)};
    *draft.Find(node.name) = {
        node.name,
        std::make_shared<Sample>(Sample::Distribution::kSquashedGaussian),
        std::move(halves)};
  }
  ForgetTrainersNoise(draft);
  return draft.Build();
}

// Probabilities have the same largest element as their logits.
ValueId BeforeSoftmax(const Graph& graph, ValueId value) {
  const Node* const node = ProducerOf(graph, value);
  if (node == nullptr || node->layer->type() != "activation") return value;
  return TextOption(*node, "function").ends_with("softmax") ? node->inputs[0]
                                                            : value;
}

// The logits behind an argmax along the last axis, perhaps reshaped.
std::optional<ValueId> LogitsBehind(const Graph& graph, ValueId index) {
  const Node* node = ProducerOf(graph, index);
  while (node != nullptr && node->layer->type() == "reshape")
    node = ProducerOf(graph, node->inputs[0]);
  if (node == nullptr || node->layer->type() != "reduce" ||
      graph.shape(node->inputs[0]).size() != 1)
    return std::nullopt;
  if (TextOption(*node, "method") != "argmax") return std::nullopt;
  return BeforeSoftmax(graph, node->inputs[0]);
}

// Gives a graph its Sample layer and its bounds.
class HeadBuilder {
 public:
  HeadBuilder(const Graph& graph, Head head, const Settings& settings,
              bool trained, GraphDraft& draft)
      : graph_(graph),
        head_(std::move(head)),
        settings_(settings),
        port_(graph.outputs()[settings.action_port]),
        size_(graph.size(port_.value)),
        given_(GivenBounds(settings, size_)),
        trained_(trained),
        draft_(draft) {}

  absl::Status Build() {
    if (head_.sample != nullptr) {
      RETURN_IF_ERROR(KeepSample());
    } else if (const std::vector<ValueId> groups = JoinedChoices();
               !groups.empty()) {
      RETURN_IF_ERROR(AddCategoricals(groups));
    } else if (settings_.discrete || head_.kind == Head::Kind::kArgmax) {
      RETURN_IF_ERROR(AddCategorical());
    } else {
      RETURN_IF_ERROR(AddGaussian());
    }
    if (given_) AddBounds();
    return absl::OkStatus();
  }

  std::vector<std::string> notices;

 private:
  absl::Status CheckDiscreteSettings() const {
    if (!given_ && !settings_.noise) return absl::OkStatus();
    return Invalid(
        "the action %s is a choice, which has no bounds and no stddev; leave "
        "out --action-min, --action-max and --noise",
        Quote(port_.name));
  }

  absl::Status KeepSample() {
    const Node& node = *head_.sample;
    const auto kind = DistributionOf(node);
    if (kind == Sample::Distribution::kCategorical)
      return CheckDiscreteSettings();
    if (settings_.discrete) {
      return Invalid(
          "layer %s samples a continuous action; leave out --discrete",
          Quote(node.name));
    }
    const bool is_last = head_.layer == &node;
    if (is_last && given_) {
      RETURN_IF_ERROR(FindRange());
      if (!trained_) {
        const size_t first_new = draft_.layers.size();
        const Shape& shape = graph_.shape(head_.y);
        const std::string stretched =
            Stretched(Reshaped(draft_, node.name, shape, {size_}));
        Replace(draft_, first_new, node.name,
                Reshaped(draft_, stretched, {size_}, shape));
      }
    }
    if (!settings_.noise) return absl::OkStatus();
    GraphDraft::Part& part = *draft_.Find(node.name);
    std::vector<float> logs(graph_.shape(node.inputs[0]).back());
    for (size_t i = 0; i < logs.size(); ++i) {
      logs[i] = static_cast<float>(std::log(
          *settings_.noise / (is_last ? std::abs(head_.scale[i]) : 1)));
    }
    part.inputs.resize(1);
    part.parameters = {{"log_stddev", Row(std::move(logs))}};
    return absl::OkStatus();
  }

  absl::Status AddCategorical() {
    const bool gives_index = head_.kind == Head::Kind::kArgmax;
    if (!gives_index && IsWhole(port_.type)) return RefuseWholeNumbers();
    RETURN_IF_ERROR(CheckDiscreteSettings());
    ValueId logits = gives_index ? head_.input : port_.value;
    if (head_.kind == Head::Kind::kSoftmax) logits = head_.input;
    logits = BeforeSoftmax(graph_, logits);
    Shape shape = graph_.shape(logits);
    if (shape.empty() || shape.back() < 2) {
      return Invalid(
          "a discrete action needs a logit for each of at least two choices, "
          "but the logits of %s have shape %s; widen the last layer, or leave "
          "out --discrete",
          Quote(port_.name), ShapeText(shape));
    }
    shape.pop_back();
    const std::string index =
        AddLayer(draft_, "sample", Sample::kType,
                 {{"distribution", std::string("categorical")}},
                 {NameOf(graph_, logits)});
    if (gives_index) {
      draft_.Redirect(NameOf(graph_, head_.y),
                      Reshaped(draft_, index, shape, graph_.shape(head_.y)));
      return absl::OkStatus();
    }
    draft_.outputs[settings_.action_port] = {port_.name, index,
                                             ElementType::kInt64};
    draft_.metadata.erase("reflexd.elements." + port_.name);
    notices.push_back(absl::StrFormat(
        "The output %s becomes the index of a choice, in place of the logits.",
        Quote(port_.name)));
    return absl::OkStatus();
  }

  // The logits of each choice, if the action joins several argmaxes.
  std::vector<ValueId> JoinedChoices() const {
    const Node* const node = ProducerOf(graph_, head_.y);
    if (node == nullptr || node->layer->type() != "concat") return {};
    std::vector<ValueId> groups;
    for (const ValueId input : node->inputs) {
      const std::optional<ValueId> logits = LogitsBehind(graph_, input);
      if (!logits) return {};
      groups.push_back(*logits);
    }
    return groups;
  }

  absl::Status AddCategoricals(const std::vector<ValueId>& groups) {
    RETURN_IF_ERROR(CheckDiscreteSettings());
    std::vector<std::string> names;
    std::vector<double> choices;
    for (const ValueId logits : groups) {
      names.push_back(NameOf(graph_, logits));
      choices.push_back(static_cast<double>(graph_.size(logits)));
    }
    const std::string indices = AddLayer(
        draft_, "sample", Sample::kType,
        {{"distribution", std::string("categorical")}, {"choices", choices}},
        {AddLayer(draft_, "logits", "concat", {}, names)});
    draft_.Redirect(
        NameOf(graph_, head_.y),
        Reshaped(draft_, indices, {std::ssize(groups)}, graph_.shape(head_.y)));
    return absl::OkStatus();
  }

  absl::Status AddGaussian() {
    if (IsWhole(port_.type)) return RefuseWholeNumbers();
    if (head_.kind == Head::Kind::kSoftmax && !given_) {
      return Invalid(
          "the output %s gives probabilities; add --discrete to choose by them",
          Quote(port_.name));
    }
    RETURN_IF_ERROR(FindRange());
    if (!range_.IsFinite()) {
      return Invalid(
          "the action %s has no bounds; give --action-min and --action-max, or "
          "--discrete if it holds the logits of a choice",
          Quote(port_.name));
    }
    const bool squashes = head_.kind == Head::Kind::kTanh;
    const ValueId mean = squashes ? head_.input : head_.y;
    const size_t first_new = draft_.layers.size();
    const std::string sample = AddLayer(
        draft_, "sample", Sample::kType,
        {{"distribution",
          std::string(squashes ? "squashed_gaussian" : "gaussian")}},
        {Reshaped(draft_, NameOf(graph_, mean), graph_.shape(mean), {size_})});
    const std::string result =
        Reshaped(draft_, trained_ ? sample : Stretched(sample), {size_},
                 graph_.shape(head_.y));
    draft_.Find(sample)->parameters = {{"log_stddev", FirstLogStddevs()}};
    // A cell remembers its own result, but a last action is the sampled one.
    const std::vector<GraphDraft::Memory> states = draft_.states;
    Replace(draft_, first_new, NameOf(graph_, head_.y), result);
    const Node* producer = ProducerOf(graph_, head_.y);
    if (producer != nullptr && !producer->layer->carried({1}).empty())
      draft_.states = states;
    return absl::OkStatus();
  }

  // Narrows the action's own range to the given bounds.
  absl::Status FindRange() {
    range_ = head_.Range();
    if (!given_) return absl::OkStatus();
    const auto is = [](float value) {
      return [value](float x) { return x == value; };
    };
    // Before it has learned, a bare tanh only says that the action is bounded.
    if (!trained_ && std::ranges::all_of(head_.scale, is(1)) &&
        std::ranges::all_of(head_.offset, is(0)))
      range_ = head_.limits;
    for (int64_t i = 0; i < size_; ++i) {
      if (given_->low[i] >= range_.high[i] ||
          given_->high[i] <= range_.low[i]) {
        return Invalid(
            "element %d of the action %s lies from %g to %g, which the bounds "
            "%g and %g leave no room in; check --action-min and --action-max",
            i, Quote(port_.name), range_.low[i], range_.high[i], given_->low[i],
            given_->high[i]);
      }
      range_.low[i] = std::max(range_.low[i], given_->low[i]);
      range_.high[i] = std::min(range_.high[i], given_->high[i]);
    }
    return absl::OkStatus();
  }

  float HalfRange(int64_t i) const {
    return (range_.high[i] - range_.low[i]) / 2;
  }

  // Makes a sample of ±1 span the action's range, so that one rate and one
  // noise suit every unit.
  std::string Stretched(const std::string& sample) {
    std::vector<float> means;
    std::vector<float> scales;
    bool is_needed = false;
    for (int64_t i = 0; i < size_; ++i) {
      const float middle = range_.low[i] + HalfRange(i);
      means.push_back((middle - head_.offset[i]) / head_.scale[i]);
      // An element that is held at one value may have any scale.
      scales.push_back(
          HalfRange(i) > 0 ? HalfRange(i) / std::abs(head_.scale[i]) : 1);
      head_.scale[i] *= scales.back();
      is_needed |= means.back() != 0 || scales.back() != 1;
    }
    if (!is_needed) return sample;
    return AddLayer(draft_, "action_scale", "unscale",
                    {{"method", std::string("mean_std")}}, {sample},
                    {{"mean", Row(means)}, {"std", Row(scales)}});
  }

  Tensor FirstLogStddevs() {
    const double share = trained_ ? kTrainedNoise : kUntrainedNoise;
    std::vector<float> logs;
    for (int64_t i = 0; i < size_; ++i) {
      const double stddev = settings_.noise.value_or(
          share * (HalfRange(i) > 0 ? HalfRange(i) : 1));
      logs.push_back(
          static_cast<float>(std::log(stddev / std::abs(head_.scale[i]))));
    }
    if (trained_ && !settings_.noise) {
      notices.push_back(absl::StrFormat(
          "The policy has no noise of its own, so it starts to explore with a "
          "stddev of %g%% of the action's range; --noise sets another.",
          50 * share));
    }
    return Row(std::move(logs));
  }

  void AddBounds() {
    const Shape& shape = graph_.shape(port_.value);
    const std::string flat = Reshaped(
        draft_, draft_.outputs[settings_.action_port].value, shape, {size_});
    const std::string bound =
        AddLayer(draft_, "action_bounds", Bound::kType, {}, {flat},
                 {{"lower", Row(given_->low)}, {"upper", Row(given_->high)}});
    draft_.outputs[settings_.action_port].value =
        Reshaped(draft_, bound, {size_}, shape);
  }

  absl::Status RefuseWholeNumbers() const {
    return Invalid(
        "the action %s holds whole numbers that no argmax chooses; export the "
        "policy with its logits as the action, and give --discrete",
        Quote(port_.name));
  }

  static bool IsWhole(ElementType type) {
    return ApiElementType(type) != ElementType::kFloat32;
  }

  const Graph& graph_;
  Head head_;
  const Settings& settings_;
  const Port& port_;
  const int64_t size_;
  const std::optional<Bounds> given_;
  const bool trained_;
  GraphDraft& draft_;
  Bounds range_;
};

}  // namespace

absl::StatusOr<PpoPolicy> PrepareForPpo(const Graph& policy,
                                        const Settings& settings) {
  ASSIGN_OR_RETURN(const Graph graph, WithPlainSampling(policy));
  ASSIGN_OR_RETURN(const Head head, FindHead(graph, settings.action_port));
  const bool trained = !settings.untrained && !LooksUntrained(graph);
  GraphDraft draft = GraphDraft::Of(graph);
  std::vector<std::string> normalizers;
  if (!trained) {
    RedrawDenseLayers(graph, head.sample ? head.sample->inputs[0] : head.input,
                      settings.frozen, settings.seed, draft);
    normalizers = AddInputNormalizers(graph, settings.frozen, draft);
  }
  HeadBuilder builder(graph, head, settings, trained, draft);
  RETURN_IF_ERROR(builder.Build());
  ASSIGN_OR_RETURN(Graph built, draft.Build());
  PpoPolicy result{std::move(built), trained, {}, std::move(builder.notices)};
  for (size_t n = 0; n < result.graph.nodes().size(); ++n) {
    if (std::ranges::count(normalizers, result.graph.nodes()[n].name) > 0)
      result.normalizers.push_back(n);
  }
  if (!trained && !settings.untrained) {
    result.notices.emplace_back(
        "The policy's weights are still random, so it starts from PPO's own.");
  }
  return result;
}

}  // namespace reflexd::learn
