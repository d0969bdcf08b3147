#include "core/layers/standardizers.h"

#include <algorithm>
#include <cmath>

#include "core/layers/bound.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

bool HasTextOption(const Node& node, const char* name, const char* text) {
  const Options options = node.layer->options();
  const auto found = options.find(name);
  return found != options.end() &&
         found->second == OptionValue(std::string(text));
}

bool IsOperation(const Node& node, const char* operation) {
  return node.layer->type() == "arithmetic" &&
         HasTextOption(node, "operation", operation);
}

bool OnlyReshapes(const Node& node) {
  return node.layer->type() == "reshape" || node.layer->type() == "flat";
}

// An imported clip at 0 is a ReLU, which leaves the bound no lower limit.
bool ClipsToUnitInterval(const Node& node) {
  return node.layer->type() == Bound::kType &&
         std::ranges::all_of(node.parameter(Bound::kUpper),
                             [](float x) { return x == 1; }) &&
         std::ranges::all_of(node.parameter(Bound::kLower),
                             [](float x) { return x == 0 || std::isinf(x); });
}

// For each value, whether what follows it treats it as a position in a range.
std::vector<bool> FindRangePositions(const Graph& graph) {
  std::vector<bool> is_constant(graph.values().size());
  std::vector<bool> is_offset(graph.values().size());
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() != "constant") continue;
    const absl::Span<const float> values = node.parameter(0);
    is_constant[node.outputs[0]] = true;
    is_offset[node.outputs[0]] =
        values[0] != 0 &&
        std::ranges::count(values, values[0]) == std::ssize(values);
  }
  std::vector<bool> in_range(graph.values().size());
  for (size_t n = graph.nodes().size(); n-- > 0;) {
    const Node& node = graph.nodes()[n];
    const auto reads = [&](const std::vector<bool>& kind) {
      return std::ranges::any_of(node.inputs,
                                 [&](ValueId input) { return kind[input]; });
    };
    const absl::string_view type = node.layer->type();
    const bool shifts =
        reads(is_offset) && (type == "add" || IsOperation(node, "add") ||
                             IsOperation(node, "subtract"));
    const bool passes_on =
        in_range[node.outputs[0]] &&
        (OnlyReshapes(node) || type == "transpose" || type == "concat" ||
         type == Bound::kType ||
         (type == "activation" && HasTextOption(node, "function", "relu")) ||
         (reads(is_constant) &&
          (IsOperation(node, "multiply") || IsOperation(node, "divide"))));
    if (!shifts && !passes_on && !ClipsToUnitInterval(node)) continue;
    for (const ValueId input : node.inputs) in_range[input] = true;
  }
  return in_range;
}

}  // namespace

std::vector<Standardizer> FindStandardizers(const Graph& graph) {
  const std::vector<bool> in_range = FindRangePositions(graph);
  std::vector<std::optional<size_t>> ports(graph.values().size());
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    ports[graph.inputs()[i].value] = i;
  }
  std::vector<Standardizer> found;
  for (size_t n = 0; n < graph.nodes().size(); ++n) {
    const Node& node = graph.nodes()[n];
    if (OnlyReshapes(node)) ports[node.outputs[0]] = ports[node.inputs[0]];
    if (node.layer->type() == Standardize::kType &&
        !in_range[node.outputs[0]]) {
      found.push_back({n, ports[node.inputs[0]]});
    }
  }
  return found;
}

}  // namespace reflexd
