#include "core/learn/sac_parts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "core/base/status.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/sample.h"
#include "core/layers/standardize.h"
#include "core/learn/graph_queries.h"
#include "core/learn/head.h"
#include "core/learn/mlp.h"

namespace reflexd::learn::sac {
namespace {

absl::Status NotPrepared() {
  return absl::DataLossError(
      "the checkpoint's policy is not one that SAC made with these settings; "
      "start a new job");
}

// Replaces the draft's inputs by one that holds each of them in turn.
void JoinInputs(GraphDraft& draft) {
  if (draft.inputs.size() == 1 && draft.inputs[0].shape.size() == 1) return;
  GraphDraft::Input joined{draft.FreeName("sac/joined"), {0}};
  for (const GraphDraft::Input& input : draft.inputs) {
    const int64_t size = ElementCount(input.shape);
    const std::string part =
        AddLayer(draft, "sac/part", "slice",
                 SliceOptions(joined.shape[0], size), {joined.name});
    draft.Redirect(input.name, AddLayer(draft, "sac/input", "reshape",
                                        ShapeOptions(input.shape), {part}));
    joined.shape[0] += size;
  }
  draft.inputs = {joined};
}

ActionSpace ActionSpaceOf(const Head& head, const Settings& settings) {
  constexpr float kFar = std::numeric_limits<float>::max();
  ActionSpace space{.squashed = DistributionOf(*head.sample) ==
                                Sample::Distribution::kSquashedGaussian};
  for (size_t i = 0; i < head.scale.size(); ++i) {
    ActionAxis& axis = space.axes.emplace_back();
    axis.low = std::max(head.limits.low[i], -kFar / 2);
    axis.high = std::min(head.limits.high[i], kFar / 2);
    if (!settings.residual.empty()) {
      const float reach = settings.residual[i % settings.residual.size()];
      if (reach <= 1e-12F) continue;
      axis.per_unit = 1 / reach;
      axis.gain = 1;
      continue;
    }
    axis.center = space.squashed ? head.offset[i] : (axis.low + axis.high) / 2;
    axis.per_unit = space.squashed ? 1 / std::abs(head.scale[i])
                                   : 2 / (axis.high - axis.low);
    axis.gain = head.scale[i] * axis.per_unit;
    axis.shift = (head.offset[i] - axis.center) * axis.per_unit;
  }
  return space;
}

// Those that AddInputNormalizers has put between an input and a clip.
std::vector<FeatureNormalizer> InputNormalizers(const Graph& policy,
                                                const Settings& settings) {
  std::vector<FeatureNormalizer> normalizers;
  int64_t offset = 0;
  for (const Port& port : policy.inputs()) {
    for (const Node& clip : policy.nodes()) {
      if (clip.layer->type() != Bound::kType) continue;
      const Node* node = ProducerOf(policy, clip.inputs[0]);
      if (node != nullptr && node->layer->type() == Standardize::kType &&
          node->inputs[0] == port.value &&
          !settings.frozen.contains(node->name))
        normalizers.push_back({node->name, offset, policy.size(port.value)});
    }
    offset += policy.size(port.value);
  }
  return normalizers;
}

absl::StatusOr<PolicyParts> SplitResidual(const Graph& policy, const Head& head,
                                          GraphDraft actor,
                                          ActionSpace actions) {
  const Node* normalizer = head.sample;
  while (normalizer->layer->type() != Standardize::kType) {
    if (normalizer->inputs.empty()) return NotPrepared();
    normalizer = ProducerOf(policy, normalizer->inputs[0]);
    if (normalizer == nullptr) return NotPrepared();
  }
  const std::string& name = NameOf(policy, normalizer->inputs[0]);
  const int64_t features = policy.size(normalizer->inputs[0]);
  actions.center_at = ObservationSize(policy);
  if (features < *actions.center_at + actions.size()) return NotPrepared();

  GraphDraft frozen = actor;
  frozen.outputs = {{name, name}};
  actor.inputs = {{actor.FreeName("sac/joined"), {features}}};
  actor.states.clear();
  actor.Redirect(name, actor.inputs[0].name);
  ASSIGN_OR_RETURN(Graph actor_graph, actor.Build());
  ASSIGN_OR_RETURN(Graph frozen_graph, frozen.Build());
  return PolicyParts{std::move(actor_graph),
                     std::move(frozen_graph),
                     features,
                     std::move(actions),
                     {{normalizer->name, 0, features}}};
}

}  // namespace

absl::StatusOr<PolicyParts> SplitPolicy(const Graph& policy,
                                        const Settings& settings) {
  ASSIGN_OR_RETURN(const Head head, FindHead(policy, settings.action_port));
  if (head.sample == nullptr || head.sample->inputs.size() != 2 ||
      policy.shape(head.sample->outputs[0]) != Shape{std::ssize(head.scale)})
    return NotPrepared();
  GraphDraft actor = GraphDraft::Of(policy);
  actor.metadata.clear();
  actor.outputs = {
      {actor.FreeName("sac/means"), NameOf(policy, head.sample->inputs[0])},
      {actor.FreeName("sac/logs"), NameOf(policy, head.sample->inputs[1])}};
  ActionSpace actions = ActionSpaceOf(head, settings);
  if (!settings.residual.empty())
    return SplitResidual(policy, head, std::move(actor), std::move(actions));
  if (head.sample != head.layer || !head.limits.IsFinite() ||
      !policy.states().empty())
    return NotPrepared();
  JoinInputs(actor);
  ASSIGN_OR_RETURN(Graph graph, actor.Build());
  PolicyParts parts{std::move(graph), std::nullopt, ObservationSize(policy),
                    std::move(actions)};
  // A trained policy's weights suit the statistics that it has.
  if (settings.untrained)
    parts.normalizers = InputNormalizers(policy, settings);
  return parts;
}

absl::StatusOr<Graph> NewCritics(int64_t inputs, int64_t width, uint64_t seed) {
  GraphDraft draft{.inputs = {{"input", {inputs}}}};
  const MlpSpec spec{.inputs = inputs,
                     .hidden = {width, width},
                     .outputs = 1,
                     .activation = "relu",
                     .layer_norm = true,
                     .hidden_gain = 1,
                     .output_gain = 0.1,
                     .seed = seed};
  const std::string first = AddMlp(draft, "first", "input", spec);
  const std::string second = AddMlp(draft, "second", "input", spec);
  draft.outputs = {{"q", AddLayer(draft, "q", "concat", {}, {first, second})}};
  return draft.Build();
}

std::optional<Graph> KeptCritics(const Graph& critic, const Graph& policy,
                                 int64_t actions) {
  const std::vector<Port>& inputs = critic.inputs();
  if (inputs.size() != policy.inputs().size() + 1 ||
      critic.outputs().size() != 1 || !critic.states().empty() ||
      critic.size(inputs.back().value) != actions)
    return std::nullopt;
  for (size_t i = 0; i < policy.inputs().size(); ++i) {
    if (inputs[i].name != policy.inputs()[i].name ||
        critic.size(inputs[i].value) != policy.size(policy.inputs()[i].value))
      return std::nullopt;
  }
  GraphDraft draft = GraphDraft::Of(critic);
  draft.metadata.clear();
  JoinInputs(draft);
  absl::StatusOr<Graph> joined = draft.Build();
  if (!joined.ok()) return std::nullopt;
  return *std::move(joined);
}

bool SuitsKeptCritics(const Graph& before, const Settings& settings,
                      const ActionSpace& actions) {
  const absl::StatusOr<Head> head = FindHead(before, settings.action_port);
  if (!head.ok() || settings.untrained || !settings.residual.empty())
    return false;
  const Bounds range = head->Range();
  for (int64_t i = 0; i < actions.size(); ++i) {
    if (!(std::abs(actions.Normalized(range.low[i], i, nullptr) + 1) < 1e-3 &&
          std::abs(actions.Normalized(range.high[i], i, nullptr) - 1) < 1e-3))
      return false;
  }
  return true;
}

int64_t WidthFor(const Graph& policy, int64_t inputs) {
  auto width = std::clamp<int64_t>(
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(inputs))), 64,
      256);
  for (const Node& node : policy.nodes()) {
    if (node.layer->type() == Combination::kType)
      width = std::max(width, policy.shape(node.outputs[0]).back());
  }
  return std::min<int64_t>(width, 512);
}

}  // namespace reflexd::learn::sac
