#include "core/learn/head.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/sample.h"
#include "core/layers/sample_and_squash.h"
#include "core/learn/graph_queries.h"

namespace reflexd::learn {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();

// clamp(scale * x + offset, low, high), for one element.
struct ClampedLine {
  double scale = 1;
  double offset = 0;
  double low = -kUnbounded;
  double high = kUnbounded;
};

// The values of a constant that repeats along the last axes of `result`.
absl::Span<const float> RepeatedConstant(const Graph& graph, ValueId value,
                                         ValueId result) {
  const Node* node = ProducerOf(graph, value);
  if (node == nullptr || node->layer->type() != "constant" ||
      node->parameters[0].trained)
    return {};
  Shape shape = graph.shape(value);
  while (!shape.empty() && shape[0] == 1) shape.erase(shape.begin());
  const Shape& whole = graph.shape(result);
  if (!std::equal(shape.rbegin(), shape.rend(), whole.rbegin())) return {};
  return node->parameter(0);
}

std::optional<ClampedLine> LineOf(const std::string& operation, double constant,
                                  bool constant_is_first) {
  if (operation == "minimum") return ClampedLine{.high = constant};
  if (operation == "maximum") return ClampedLine{.low = constant};
  if (!std::isfinite(constant)) return std::nullopt;
  if (operation == "add") return ClampedLine{.offset = constant};
  if (operation == "subtract") {
    return constant_is_first ? ClampedLine{-1, constant}
                             : ClampedLine{1, -constant};
  }
  if (constant == 0) return std::nullopt;
  if (operation == "multiply") return ClampedLine{constant};
  if (operation == "divide" && !constant_is_first)
    return ClampedLine{1 / constant};
  return std::nullopt;
}

// A node that maps each element of `input` by a line. The lines repeat.
struct ElementMap {
  ValueId input = 0;
  std::vector<ClampedLine> lines;
};

std::optional<ElementMap> ArithmeticMap(const Graph& graph, const Node& node) {
  const std::string operation = TextOption(node, "operation", "add");
  for (size_t side = 0; node.inputs.size() == 2 && side < 2; ++side) {
    ElementMap map{node.inputs[1 - side]};
    if (graph.size(map.input) != graph.size(node.outputs[0])) continue;
    for (const float constant :
         RepeatedConstant(graph, node.inputs[side], node.outputs[0])) {
      const auto line = LineOf(operation, constant, side == 0);
      if (!line) return std::nullopt;
      map.lines.push_back(*line);
    }
    if (!map.lines.empty()) return map;
  }
  return std::nullopt;
}

std::optional<ElementMap> UnscaleMap(const Node& node) {
  const Options options = node.layer->options();
  OptionReader reader(options);
  const std::string method = reader.Text("method", "min_max");
  if (method != "min_max" && method != "mean_std") return std::nullopt;
  const double low = reader.Number("low", -1);
  const double span = reader.Number("high", 1) - low;
  ElementMap map{node.inputs[0]};
  for (size_t i = 0; i < node.parameter(0).size(); ++i) {
    // The parameters are the minima, maxima, means and deviations.
    const auto at = [&](int which) { return double{node.parameter(which)[i]}; };
    const double scale = (at(1) - at(0)) / span;
    map.lines.push_back(method == "min_max"
                            ? ClampedLine{scale, at(0) - low * scale}
                            : ClampedLine{at(3), at(2)});
    if (map.lines.back().scale == 0) return std::nullopt;
  }
  return map;
}

std::optional<ElementMap> ElementMapOf(const Graph& graph, const Node& node) {
  const absl::string_view type = node.layer->type();
  if (type == "arithmetic" || type == "add") return ArithmeticMap(graph, node);
  if (type == "unscale") return UnscaleMap(node);
  if (type == "reshape" || type == "flat" || type == "dropout" ||
      (type == Activation::kType && TextOption(node, "function") == "identity"))
    return ElementMap{node.inputs[0], {ClampedLine{}}};
  if (type != Bound::kType) return std::nullopt;
  ElementMap map{node.inputs[0]};
  for (size_t i = 0; i < node.parameter(Bound::kLower).size(); ++i) {
    map.lines.push_back({.low = node.parameter(Bound::kLower)[i],
                         .high = node.parameter(Bound::kUpper)[i]});
  }
  return map;
}

// `outer` applied to the result of `inner`.
ClampedLine Composed(const ClampedLine& outer, const ClampedLine& inner) {
  const auto end = [&](double x) {
    return std::clamp(outer.scale * x + outer.offset, outer.low, outer.high);
  };
  return {outer.scale * inner.scale, outer.scale * inner.offset + outer.offset,
          std::min(end(inner.low), end(inner.high)),
          std::max(end(inner.low), end(inner.high))};
}

Head::Kind KindOf(const Graph& graph, const Node& node) {
  using enum Head::Kind;
  const absl::string_view type = node.layer->type();
  if (type == Sample::kType) return kSample;
  if (type == SampleAndSquash::kType) return kSampleAndSquash;
  if (type == Activation::kType) {
    const std::string function = TextOption(node, "function");
    if (function == "tanh") return kTanh;
    if (function == "softmax" || function == "log_softmax") return kSoftmax;
  }
  if (type == "reduce" && TextOption(node, "method") == "argmax") {
    const Options options = node.layer->options();
    const int64_t axis = OptionReader(options).Integers("axes", Shape{-1})[0];
    if (axis == -1 || axis + 1 == std::ssize(graph.shape(node.inputs[0])))
      return kArgmax;
  }
  return kPlain;
}

absl::StatusOr<const Node*> SampleBefore(const Graph& graph, const Port& port) {
  std::vector<bool> needed(graph.values().size());
  needed[port.value] = true;
  const Node* sample = nullptr;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend();
       ++node) {
    const bool is_needed = std::ranges::any_of(
        node->outputs, [&](ValueId value) -> bool { return needed[value]; });
    for (const ValueId input : node->inputs)
      needed[input] = needed[input] || is_needed;
    if (node->layer->type() != Sample::kType) continue;
    if (sample != nullptr) {
      return Invalid(
          "the model samples in layers %s and %s, and a learner takes one "
          "'sample' layer; export it with one, or with none",
          Quote(node->name), Quote(sample->name));
    }
    if (!is_needed) {
      return Invalid(
          "the action %s does not depend on layer %s, which samples; name the "
          "output that does as the action",
          Quote(port.name), Quote(node->name));
    }
    if (graph.values()[node->outputs[0]].loop != kNoLoop) {
      return Invalid(
          "layer %s samples in each turn of a loop, and a learner takes one "
          "sample a step; move it after the loop",
          Quote(node->name));
    }
    sample = &*node;
  }
  return sample;
}

}  // namespace

bool Head::IsSquashed() const {
  return kind == Kind::kTanh || kind == Kind::kSampleAndSquash ||
         (kind == Kind::kSample &&
          DistributionOf(*layer) == Sample::Distribution::kSquashedGaussian);
}

Bounds Head::Range() const {
  Bounds range = limits;
  for (size_t i = 0; IsSquashed() && i < scale.size(); ++i) {
    const float reach = std::abs(scale[i]);
    range.low[i] = std::clamp(offset[i] - reach, limits.low[i], limits.high[i]);
    range.high[i] =
        std::clamp(offset[i] + reach, limits.low[i], limits.high[i]);
  }
  return range;
}

absl::StatusOr<Head> FindHead(const Graph& graph, size_t action_port) {
  const Port& port = graph.outputs()[action_port];
  Head head{.y = port.value};
  ASSIGN_OR_RETURN(head.sample, SampleBefore(graph, port));
  std::vector<ClampedLine> lines(graph.size(port.value));
  while (const Node* node = ProducerOf(graph, head.y)) {
    const std::optional<ElementMap> map = ElementMapOf(graph, *node);
    if (!map) {
      head.kind = KindOf(graph, *node);
      if (head.kind != Head::Kind::kPlain) head.layer = node;
      break;
    }
    for (size_t i = 0; i < lines.size(); ++i)
      lines[i] = Composed(lines[i], map->lines[i % map->lines.size()]);
    head.y = map->input;
  }
  head.input = head.layer == nullptr ? head.y : head.layer->inputs[0];
  for (const ClampedLine& line : lines) {
    head.scale.push_back(static_cast<float>(line.scale));
    head.offset.push_back(static_cast<float>(line.offset));
    head.limits.low.push_back(static_cast<float>(line.low));
    head.limits.high.push_back(static_cast<float>(line.high));
  }
  return head;
}

}  // namespace reflexd::learn
