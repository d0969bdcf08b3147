#include "core/learn/ppo_graphs.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/layers/bound.h"
#include "core/layers/registry.h"
#include "core/layers/sample.h"
#include "core/learn/graph_queries.h"
#include "core/learn/mlp.h"

namespace reflexd::learn {
namespace {

enum class Flow { kStart, kPass, kStop };

// Whether something that starts at one node flows into a next state.
bool ReachesState(const Graph& graph, Flow (*flow_at)(const Node&)) {
  std::vector<bool> reached(graph.values().size());
  for (const Node& node : graph.nodes()) {
    const Flow flow = flow_at(node);
    const bool is_reached =
        flow == Flow::kStart ||
        (flow == Flow::kPass &&
         std::ranges::any_of(node.inputs,
                             [&](ValueId id) -> bool { return reached[id]; }));
    for (const ValueId output : node.outputs) reached[output] = is_reached;
  }
  return std::ranges::any_of(graph.states(), [&](const State& state) -> bool {
    return reached[state.next];
  });
}

bool IsSample(const Node& node) { return node.layer->type() == Sample::kType; }

// `graph` with the parameters of the nodes of the same names in `source`.
absl::StatusOr<Graph> WithNamesakes(const Graph& source, const Graph& graph,
                                    bool only_trained) {
  std::map<absl::string_view, const Node*> by_name;
  for (const Node& node : source.nodes()) by_name[node.name] = &node;
  std::vector<Node> nodes = graph.nodes();
  for (Node& node : nodes) {
    const auto found = by_name.find(node.name);
    if (found == by_name.end()) continue;
    for (size_t p = 0; p < node.parameters.size(); ++p) {
      if (only_trained && !node.parameters[p].trained) continue;
      node.parameters[p].tensor = found->second->parameters[p].tensor;
    }
  }
  return graph.WithValues(std::move(nodes), graph.states());
}

// A policy's draft in which ordinary layers stand for the Sample layer.
class Derivation {
 public:
  explicit Derivation(const Graph& policy)
      : policy_(policy),
        node_(SampleOf(policy)),
        layer_(static_cast<const Sample&>(*node_.layer)),
        draft_(GraphDraft::Of(policy)),
        centers_(policy.values()[node_.inputs[0]].name) {
    draft_.metadata.clear();
    draft_.outputs.clear();
    Show(centers_);
    if (layer_.distribution() == Sample::Distribution::kCategorical) return;
    const Shape width = {policy.shape(node_.inputs[0]).back()};
    if (node_.inputs.size() == 1) {
      log_stddevs_ = node_.name;
    } else {
      log_stddevs_ =
          AddLayer(draft_, "log_stddevs", Bound::kType, {},
                   {policy.values()[node_.inputs[1]].name},
                   {{"lower", Tensor::Filled(width, Sample::kLeastLogStddev)},
                    {"upper", Tensor::Filled(width, Sample::kMostLogStddev)}});
    }
  }

  // Returns the name of the input that the states' sample comes from.
  std::string AddInput() {
    draft_.inputs.push_back(
        {draft_.FreeName("drawn"), policy_.shape(node_.inputs[0])});
    return draft_.inputs.back().name;
  }

  std::string WithNoise(std::string noise) {
    const auto arithmetic = [&](const std::string& operation,
                                std::vector<std::string> inputs) {
      return AddLayer(draft_, "noise_" + operation, "arithmetic",
                      {{"operation", operation}}, std::move(inputs));
    };
    if (!log_stddevs_.empty())
      noise = arithmetic("multiply", {noise, Apply("exp", log_stddevs_)});
    return arithmetic("add", {centers_, noise});
  }

  // Makes the readers of the sample read what `choice` leads to.
  void Choose(const std::string& choice) {
    std::string result = choice;
    if (layer_.distribution() == Sample::Distribution::kSquashedGaussian)
      result = Apply("tanh", choice);
    if (layer_.distribution() == Sample::Distribution::kCategorical)
      result =
          AddLayer(draft_, "chosen", Sample::kType, layer_.options(), {choice});
    for (size_t i = 0; i < policy_.nodes().size(); ++i)
      std::ranges::replace(draft_.layers[i].inputs, node_.name, result);
    for (GraphDraft::Memory& state : draft_.states) {
      if (state.next == node_.name) state.next = result;
    }
  }

  absl::StatusOr<Graph> Build(const std::vector<ValueId>& shown,
                              bool shows_states) {
    if (!log_stddevs_.empty()) Show(log_stddevs_);
    for (const ValueId value : shown) Show(policy_.values()[value].name);
    for (size_t i = 0; shows_states && i < draft_.states.size(); ++i)
      Show(draft_.states[i].next);
    if (!node_.parameters.empty()) {
      // It keeps the Sample layer's name, which is how its values go back.
      const Tensor& values = *node_.parameters[Sample::kLogStddev].tensor;
      *draft_.Find(node_.name) = {
          node_.name,
          MakeLayer(
              "constant",
              {{"shape", std::vector{static_cast<double>(values.shape[0])}},
               {"trained", true}})
              .value(),
          {},
          {{"value", values}}};
    }
    return draft_.Build();
  }

 private:
  std::string Apply(const std::string& function, const std::string& input) {
    return AddLayer(draft_, "sample_" + function, "activation",
                    {{"function", function}}, {input});
  }

  void Show(const std::string& value) {
    draft_.outputs.push_back(
        {absl::StrCat("shown_", draft_.outputs.size()), value});
  }

  const Graph& policy_;
  const Node& node_;
  const Sample& layer_;
  GraphDraft draft_;
  const std::string centers_;
  std::string log_stddevs_;  // Empty for a categorical.
};

}  // namespace

const Node& SampleOf(const Graph& policy) {
  return *std::ranges::find_if(policy.nodes(), IsSample);
}

bool RemembersSample(const Graph& policy) {
  return ReachesState(policy, [](const Node& node) {
    return IsSample(node) ? Flow::kStart : Flow::kPass;
  });
}

bool LearnsThroughTime(const Graph& policy) {
  return ReachesState(policy, [](const Node& node) {
    if (IsSample(node)) return Flow::kStop;
    return IsTrained(node) ? Flow::kStart : Flow::kPass;
  });
}

absl::StatusOr<Graph> ReplayGraph(const Graph& policy,
                                  const std::vector<ValueId>& shown) {
  Derivation derivation(policy);
  if (RemembersSample(policy))
    derivation.Choose(derivation.WithNoise(derivation.AddInput()));
  return derivation.Build(shown, /*shows_states=*/true);
}

absl::StatusOr<Graph> TrainingGraph(const Graph& policy) {
  Derivation derivation(policy);
  if (RemembersSample(policy)) derivation.Choose(derivation.AddInput());
  return derivation.Build({}, /*shows_states=*/false);
}

absl::StatusOr<Graph> WithWeightsOf(const Graph& policy, const Graph& derived) {
  return WithNamesakes(policy, derived, /*only_trained=*/false);
}

absl::StatusOr<Graph> WithTrainedWeightsOf(const Graph& derived,
                                           const Graph& policy) {
  return WithNamesakes(derived, policy, /*only_trained=*/true);
}

}  // namespace reflexd::learn
