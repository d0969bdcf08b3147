#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/formats/description.h"

namespace reflexd {
namespace {

std::vector<CarriedSpec> CarriedBy(const Node& node, const Graph& graph) {
  if (node.inputs.empty()) return {};
  return node.layer->carried(graph.shape(node.inputs[0]));
}

// Whether the states are just those that GraphBuilder makes for recurrent
// layers, so that a description need not list them.
bool StatesAreImplied(const Graph& graph) {
  size_t index = 0;
  for (const Node& node : graph.nodes()) {
    const std::vector<CarriedSpec> carried = CarriedBy(node, graph);
    const ValueId first = node.outputs[0] - static_cast<int>(carried.size());
    for (int i = 0; i < std::ssize(carried); ++i) {
      if (index == graph.states().size()) return false;
      const State& state = graph.states()[index++];
      if (node.inputs.size() != 1 + carried.size() || node.inputs[0] >= first ||
          node.inputs[1 + i] != first + i || state.current != first + i ||
          state.next != node.outputs[i] ||
          graph.values()[state.current].name !=
              absl::StrCat(node.name, ".", carried[i].name)) {
        return false;
      }
    }
  }
  return index == graph.states().size();
}

class Writer {
 public:
  Writer(const Graph& graph, const TensorEncoder& encode)
      : graph_(graph), encode_(encode), implied_(StatesAreImplied(graph)) {
    for (const Node& node : graph.nodes()) {
      for (const Parameter& parameter : node.parameters) {
        has_ties_ |=
            !owners_.try_emplace(parameter.tensor.get(), &node, &parameter)
                 .second;
      }
    }
  }

  Json Write(const std::optional<Example>& example) const {
    Json json;
    json.Add("format_version", {has_ties_ || HasLoops(graph_) ? 2.0 : 1.0});
    if (!graph_.metadata().empty()) {
      Json metadata;
      for (const auto& [key, text] : graph_.metadata())
        metadata.Add(key, {text});
      json.Add("metadata", std::move(metadata));
    }
    json.Add("inputs", Each(graph_.inputs(), &Writer::WriteInput));
    if (!implied_)
      json.Add("states", Each(graph_.states(), &Writer::WriteState));
    json.Add("layers", Each(graph_.nodes(), &Writer::WriteLayer));
    json.Add("outputs", Each(graph_.outputs(), &Writer::WriteOutput));
    if (example) json.Add("example", WriteExample(*example));
    return json;
  }

 private:
  template <typename T>
  Json Each(const std::vector<T>& items,
            Json (Writer::*write)(const T&) const) const {
    Json::List list;
    for (const T& item : items) list.push_back((this->*write)(item));
    return {std::move(list)};
  }

  Json WriteName(const ValueId& value) const {
    return {graph_.values()[value].name};
  }

  static void WriteType(const Port& port, Json& json) {
    if (port.type == ElementType::kFloat32) return;
    json.Add("dtype", {std::string(ElementTypeName(port.type))});
  }

  Json WriteInput(const Port& port) const {
    Json json;
    json.Add("name", {port.name});
    json.Add("shape", Json::OfWholes(graph_.shape(port.value)));
    WriteType(port, json);
    return json;
  }

  Json WriteOutput(const Port& port) const {
    Json json;
    json.Add("name", {port.name});
    json.Add("value", WriteName(port.value));
    WriteType(port, json);
    return json;
  }

  Json WriteState(const State& state) const {
    const std::string& name = graph_.values()[state.current].name;
    Json json = WriteInput({name, state.current});
    json.Add("initial", encode_("states/" + name, *state.initial));
    json.Add("next", WriteName(state.next));
    return json;
  }

  Json WriteLayer(const Node& node) const {
    Json json;
    json.Add("name", {node.name});
    json.Add("type", {std::string(node.layer->type())});
    for (const auto& [key, option] : node.layer->options()) {
      json.Add(key, std::visit([](const auto& x) { return Json{x}; }, option));
    }
    Json parameters;
    const auto add = [&](const std::string& name, const Tensor& tensor) {
      parameters.Add(
          name, encode_(absl::StrCat("layers/", node.name, "/", name), tensor));
    };
    for (const Parameter& parameter : node.parameters) {
      const auto [owner, first] = owners_.at(parameter.tensor.get());
      if (first == &parameter) {
        add(parameter.name, *parameter.tensor);
        continue;
      }
      Json tie;
      tie.Add("same_as", {owner->name});
      if (first->name != parameter.name) tie.Add("parameter", {first->name});
      parameters.Add(parameter.name, std::move(tie));
    }
    std::vector<ValueId> inputs = node.inputs;
    if (implied_) {
      for (const CarriedSpec& carried : CarriedBy(node, graph_)) {
        const auto state =
            std::ranges::find(graph_.states(), inputs[1], &State::current);
        add("initial_" + carried.name, *state->initial);
        inputs.erase(inputs.begin() + 1);
      }
    }
    json.Add("inputs", Each(inputs, &Writer::WriteName));
    if (parameters.As<Json::Object>() != nullptr) {
      json.Add("parameters", std::move(parameters));
    }
    return json;
  }

  Json WriteExample(const Example& example) const {
    Json json;
    json.Add("steps", {static_cast<double>(example.inputs[0].shape[0])});
    json.Add("rows", {static_cast<double>(example.inputs[0].shape[1])});
    const auto add = [&](const char* side, const std::vector<Port>& ports,
                         const std::vector<Tensor>& tensors) {
      Json by_port;
      for (size_t i = 0; i < ports.size(); ++i) {
        const std::string& name = ports[i].name;
        by_port.Add(name, encode_(absl::StrCat("example/", side, "/", name),
                                  tensors[i]));
      }
      json.Add(side, std::move(by_port));
    };
    add("inputs", graph_.inputs(), example.inputs);
    add("outputs", graph_.outputs(), example.outputs);
    return json;
  }

  const Graph& graph_;
  const TensorEncoder& encode_;
  const bool implied_;
  // The first use of each tensor, which holds its values.
  std::map<const Tensor*, std::pair<const Node*, const Parameter*>> owners_;
  bool has_ties_ = false;
};

}  // namespace

Json Describe(const Graph& graph, const std::optional<Example>& example,
              const TensorEncoder& encode) {
  return Writer(graph, encode).Write(example);
}

}  // namespace reflexd
