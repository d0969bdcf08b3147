#include "core/onnx/cache/cache_ports.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "core/onnx/decide/port_names.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {
namespace {

class CacheFinder {
 public:
  CacheFinder(const Model& model, const OnnxOptions& options,
              const std::vector<InputShape>& shapes)
      : graph_(model.graph), options_(options), shapes_(shapes) {
    for (const OnnxNode& node : graph_.nodes) {
      if (!node.outputs.empty() && !node.inputs.empty())
        makers_[node.outputs[0]] = &node;
    }
  }

  // The pairs that may be caches, if they turn out to grow.
  CachePorts Candidates() const {
    CachePorts ports;
    for (const bool by_structure : {false, true}) {
      for (size_t input = 0; input < graph_.inputs.size(); ++input) {
        if (shapes_[input].open.empty() || IsExcluded(graph_.inputs[input]))
          continue;
        for (size_t output = 0; output < graph_.outputs.size(); ++output) {
          if (std::ranges::any_of(ports.pairs, [&](const CachePair& pair) {
                return pair.input == input || pair.output == output;
              })) {
            continue;
          }
          if (const auto pair = Link(input, output, by_structure))
            ports.pairs.push_back(*pair);
        }
      }
    }
    FindMask(ports);
    return ports;
  }

 private:
  bool IsExcluded(const DeclaredPort& port) const {
    return std::ranges::count(options_.not_state, port.name) > 0;
  }

  // The value that `name` is a part or a copy of. A damaged file may go round
  // in a circle.
  std::string Uncut(std::string name) const {
    constexpr int kMaxCuts = 16;
    for (int cuts = 0; cuts < kMaxCuts && makers_.contains(name); ++cuts) {
      const OnnxNode& node = *makers_.at(name);
      if (node.op != "Slice" && node.op != "Identity" && node.op != "Cast")
        break;
      name = node.inputs[0];
    }
    return name;
  }

  // The symbolic axis on which the output joins the input to something else.
  int64_t JoinedAxis(size_t input, size_t output) const {
    const auto maker = makers_.find(Uncut(graph_.outputs[output].name));
    if (maker == makers_.end() || maker->second->op != "Concat") return kNoAxis;
    const OnnxNode& node = *maker->second;
    const auto axis = node.attributes.find("axis");
    const std::string& name = graph_.inputs[input].name;
    const auto is_input = [&](const std::string& part) {
      return Uncut(part) == name;
    };
    // The new tokens may be an input too, and as a rule come last.
    const bool joins = NamesMemory(name)
                           ? std::ranges::any_of(node.inputs, is_input)
                           : is_input(node.inputs[0]);
    if (!joins || axis == node.attributes.end() ||
        axis->second.ints.size() != 1)
      return kNoAxis;
    int64_t index = axis->second.ints[0];
    if (index < 0) index += std::ssize(shapes_[input].shape);
    return Contains(shapes_[input].open, index) ? index : kNoAxis;
  }

  // The one symbolic axis that is not the batch.
  int64_t SoleOpenAxis(size_t input) const {
    Ints axes = shapes_[input].open;
    std::erase(axes, shapes_[input].batch_axis);
    return axes.size() == 1 ? axes[0] : kNoAxis;
  }

  std::optional<CachePair> Link(size_t input, size_t output,
                                bool by_structure) const {
    const std::string& past = graph_.inputs[input].name;
    const std::string& present = graph_.outputs[output].name;
    const int64_t joined = JoinedAxis(input, output);
    const int64_t axis = joined != kNoAxis ? joined : SoleOpenAxis(input);
    if (axis == kNoAxis || IsExcluded(graph_.outputs[output])) return {};
    for (const auto& [given_input, given_output] : options_.states) {
      if (given_input == past && given_output == present)
        return CachePair{input, output, axis, "as the options say"};
      if (given_input == past || given_output == present) return {};
    }
    if (MatchNames(past, present) >= NameMatch::kSameWords)
      return CachePair{input, output, axis, "by their names"};
    // A first output that continues a sequence may well be the result.
    if (!by_structure || joined == kNoAxis || NamesSensor(past) ||
        (output == 0 && !NamesMemory(present))) {
      return {};
    }
    return CachePair{input, output, axis, "as a cache that is appended to"};
  }

  // Hugging Face's decoders take their tokens first, as [batch, tokens, ...].
  void FindMask(CachePorts& ports) const {
    for (size_t input = 0; input < graph_.inputs.size(); ++input) {
      const InputShape& shape = shapes_[input];
      if (std::ranges::count(ports.pairs, input, &CachePair::input) > 0)
        continue;
      if (graph_.inputs[input].name == "attention_mask") {
        if (shape.shape.size() == 2 && Contains(shape.open, 1) &&
            !IsExcluded(graph_.inputs[input])) {
          ports.mask = input;
        }
      } else if (ports.new_tokens == 0 && shape.shape.size() > 1) {
        ports.new_tokens = shape.shape[1];
      }
    }
  }

  const Body& graph_;
  const OnnxOptions& options_;
  const std::vector<InputShape>& shapes_;
  std::map<std::string, const OnnxNode*> makers_;
};

}  // namespace

Refs CachePorts::MakeInputs(Program& program, const Model& model,
                            const std::vector<InputShape>& shapes,
                            const Ints& lengths, int64_t step) const {
  Refs inputs;
  for (size_t i = 0; i < model.graph.inputs.size(); ++i) {
    const Type type = *model.graph.inputs[i].type;
    Shape shape = shapes[i].shape;
    const auto pair = std::ranges::find(pairs, i, &CachePair::input);
    if (pair != pairs.end()) shape[pair->axis] = lengths[pair - pairs.begin()];
    if (mask == i) shape[1] = (step + 1) * new_tokens;
    inputs.push_back(mask == i
                         ? program.Expand(program.Scalar(1, type), shape)
                         : program.Make({.op = Op::kInput,
                                         .type = type,
                                         .shape = shape,
                                         .numbers = {std::ssize(inputs)}}));
  }
  return inputs;
}

CachePorts FindCachePorts(const Model& model, const OnnxOptions& options,
                          std::vector<InputShape>& shapes, Budget budget) {
  CachePorts ports = CacheFinder(model, options, shapes).Candidates();
  if (ports.pairs.empty()) return {};
  const int64_t length = ports.mask ? ports.new_tokens : 1;
  Program program(budget, model.has_doubles);
  const std::vector<TracedOutput> outputs =
      Trace(model,
            ports.MakeInputs(program, model, shapes,
                             Ints(ports.pairs.size(), length), 1),
            program);
  std::erase_if(ports.pairs, [&](const CachePair& pair) {
    const Ref present = outputs[pair.output].term;
    // What stands in the way of a likely cache is best told of it as a cache.
    const std::string& past = model.graph.inputs[pair.input].name;
    if (present == nullptr)
      return !absl::StrContains(past, "past") &&
             !absl::StrContains(past, "cache");
    return present->rank() != std::ssize(shapes[pair.input].shape) ||
           present->shape[pair.axis] <= length;
  });
  if (ports.pairs.empty()) return {};

  const auto settle = [&](size_t input, int64_t axis) {
    InputShape& shape = shapes[input];
    std::erase(shape.open, axis);
    if (shape.batch_axis == axis) {
      shape.batch_axis = shape.open.size() == 1 ? shape.open[0] : kNoAxis;
      shape.batch_symbol.clear();
    }
    shape.guessed.clear();
  };
  for (const CachePair& pair : ports.pairs) settle(pair.input, pair.axis);
  if (ports.mask) settle(*ports.mask, 1);
  return ports;
}

}  // namespace reflexd::onnx_import
