#include "core/learn/untrained.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/learn/graph_queries.h"
#include "core/learn/mlp.h"
#include "core/learn/running_normalizer.h"

namespace reflexd::learn {
namespace {

// Fewer weights than this say too little, and a person may have chosen them.
constexpr size_t kTellingWeights = 128;
constexpr double kOutputGain = 0.01;

bool IsDrawnWithin(absl::Span<const float> values, double bound) {
  double squares = 0;
  for (const float value : values) {
    if (std::abs(value) > bound * (1 + 1e-6)) return false;
    squares += double{value} * value;
  }
  // A uniform distribution's mean square is a third of its bound's square.
  return values.size() < kTellingWeights ||
         squares > 0.2 * bound * bound * static_cast<double>(values.size());
}

// Whether a layer takes its input as amounts, and not as ids or as raw pixels.
bool ReadsMeasurements(const Node& node) {
  static constexpr absl::string_view kTypes[] = {
      "combination", "convolution", "gru",     "lstm",
      "history",     "concat",      "reshape", "flat"};
  return std::ranges::count(kTypes, node.layer->type()) > 0;
}

bool IsEmptyNormalizer(const Node& node) {
  const auto all_are = [&](int parameter, float value) {
    return std::ranges::all_of(node.parameter(parameter),
                               [&](float x) { return x == value; });
  };
  return node.layer->type() == Standardize::kType &&
         all_are(Standardize::kMean, 0) && all_are(Standardize::kPrecision, 1);
}

}  // namespace

bool LooksUntrained(const Graph& graph) {
  int layers = 0;
  bool is_telling = false;
  for (const Node& node : graph.nodes()) {
    std::vector<Shape> shapes;
    for (const ValueId input : node.inputs)
      shapes.push_back(graph.shape(input));
    const absl::StatusOr<Signature> signature = node.layer->Resolve(shapes);
    if (!signature.ok()) return false;
    bool is_drawn = false;
    for (size_t p = 0; p < node.parameters.size(); ++p) {
      const ParameterSpec& spec = signature->parameters[p];
      const absl::Span<const float> values = node.parameters[p].tensor->values;
      if (!spec.trained || spec.uniform_bound == 0) continue;
      const bool is_zero_bias =
          spec.glorot_bound == 0 &&
          std::ranges::all_of(values, [](float x) { return x == 0; });
      if (is_zero_bias) continue;
      if (!IsDrawnWithin(values, spec.uniform_bound) &&
          !IsDrawnWithin(values, spec.glorot_bound))
        return false;
      is_drawn = true;
      is_telling |= values.size() >= kTellingWeights;
    }
    layers += is_drawn ? 1 : 0;
  }
  return is_telling && layers >= 2;
}

void RedrawDenseLayers(const Graph& graph, ValueId output,
                       const std::set<std::string>& frozen, uint64_t seed,
                       GraphDraft& draft) {
  // The values that reach `output` through no layer with weights.
  std::set<ValueId> last = {output};
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend();
       ++node) {
    const bool is_last = last.contains(node->outputs[0]);
    if (is_last && !IsTrained(*node))
      last.insert(node->inputs.begin(), node->inputs.end());
    if (node->layer->type() != Combination::kType ||
        frozen.contains(node->name))
      continue;
    GraphDraft::Part& part = *draft.Find(node->name);
    // Tied layers have no one gain that suits them all.
    if (!part.shared.empty()) continue;
    auto& parameters = part.parameters;
    Tensor& weights = parameters.at("weights");
    // The old weights take part, so that a description's seed still counts.
    Random random(
        seed ^ uint64_t{std::bit_cast<uint32_t>(weights.values[0])} << 32,
        node->name);
    weights =
        OrthogonalMatrix(weights.shape[0], weights.shape[1],
                         is_last ? kOutputGain : std::numbers::sqrt2, random);
    if (parameters.contains("bias"))
      std::ranges::fill(parameters.at("bias").values, 0.0F);
  }
}

std::vector<std::string> AddInputNormalizers(
    const Graph& graph, const std::set<std::string>& frozen,
    GraphDraft& draft) {
  std::vector<std::string> names;
  for (const Port& port : graph.inputs()) {
    const Shape& shape = graph.shape(port.value);
    std::vector<const Node*> readers;
    for (const Node& node : graph.nodes()) {
      if (std::ranges::count(node.inputs, port.value) > 0)
        readers.push_back(&node);
    }
    if (shape.empty() || readers.empty() ||
        std::ranges::count(graph.outputs(), port.value, &Port::value) > 0 ||
        std::ranges::any_of(readers, [&](const Node* reader) {
          return frozen.contains(reader->name);
        }))
      continue;
    const auto filled = [&](float value) {
      return Tensor::Filled({shape.back()}, value);
    };
    if (readers.size() == 1 && IsEmptyNormalizer(*readers[0])) {
      names.push_back(readers[0]->name);
    } else if (std::ranges::all_of(readers, [](const Node* reader) {
                 return ReadsMeasurements(*reader);
               })) {
      names.push_back(AddLayer(
          draft, port.name + "_normalizer", Standardize::kType, {}, {port.name},
          {{"mean", filled(0)}, {"precision", filled(1)}}));
      draft.Redirect(port.name, names.back());
    } else {
      continue;
    }
    const std::string clip =
        AddLayer(draft, port.name + "_clip", Bound::kType, {}, {names.back()},
                 {{"lower", filled(-RunningNormalizer::kClip)},
                  {"upper", filled(RunningNormalizer::kClip)}});
    draft.Redirect(names.back(), clip);
  }
  return names;
}

}  // namespace reflexd::learn
