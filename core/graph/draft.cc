#include "core/graph/draft.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// The layers that the outputs and states depend on, each after its inputs and
// otherwise in the draft's order.
absl::StatusOr<std::vector<size_t>> RunningOrder(const GraphDraft& draft) {
  std::map<absl::string_view, size_t> by_name;
  for (size_t i = 0; i < draft.layers.size(); ++i)
    by_name.emplace(draft.layers[i].name, i);
  std::map<size_t, std::set<size_t>> awaited;  // By each layer that is needed.
  std::map<size_t, std::set<size_t>> readers;
  std::vector<size_t> unexplored;
  const auto need = [&](absl::string_view value) -> std::optional<size_t> {
    auto found = by_name.find(value);
    if (found == by_name.end())  // Perhaps it is a further output.
      found = by_name.find(value.substr(0, value.rfind(':')));
    if (found == by_name.end()) return std::nullopt;
    if (awaited.try_emplace(found->second).second)
      unexplored.push_back(found->second);
    return found->second;
  };
  for (const GraphDraft::Output& output : draft.outputs) need(output.value);
  for (const GraphDraft::Memory& state : draft.states) need(state.next);
  std::set<size_t> ready;
  while (!unexplored.empty()) {
    const size_t layer = unexplored.back();
    unexplored.pop_back();
    for (const std::string& input : draft.layers[layer].inputs) {
      const auto is_input = [&](const auto& x) { return x.name == input; };
      if (std::ranges::any_of(draft.inputs, is_input) ||
          std::ranges::any_of(draft.states, is_input))
        continue;
      if (const std::optional<size_t> source = need(input)) {
        awaited[layer].insert(*source);
        readers[*source].insert(layer);
      }
    }
    if (awaited[layer].empty()) ready.insert(layer);
  }
  std::vector<size_t> order;
  while (!ready.empty()) {
    order.push_back(ready.extract(ready.begin()).value());
    for (const size_t reader : readers[order.back()]) {
      awaited[reader].erase(order.back());
      if (awaited[reader].empty()) ready.insert(reader);
    }
  }
  if (order.size() == awaited.size()) return order;
  return Invalid("some layers depend on themselves");
}

}  // namespace

GraphDraft GraphDraft::Of(const Graph& graph) {
  const auto name_of = [&](ValueId id) { return graph.values()[id].name; };
  GraphDraft draft{.metadata = graph.metadata()};
  for (const Port& port : graph.inputs())
    draft.inputs.push_back({port.name, graph.shape(port.value), port.type});
  for (const Port& port : graph.outputs())
    draft.outputs.push_back({port.name, name_of(port.value), port.type});
  for (const State& state : graph.states()) {
    draft.states.push_back(
        {name_of(state.current), name_of(state.next), *state.initial});
  }
  std::map<const Tensor*, int> uses;
  for (const Node& node : graph.nodes()) {
    for (const Parameter& parameter : node.parameters)
      ++uses[parameter.tensor.get()];
  }
  for (const Node& node : graph.nodes()) {
    Part& part = draft.layers.emplace_back(Part{node.name, node.layer});
    for (const ValueId input : node.inputs)
      part.inputs.push_back(name_of(input));
    for (const Parameter& parameter : node.parameters) {
      if (uses[parameter.tensor.get()] > 1) {
        part.shared[parameter.name] = parameter.tensor;
      } else {
        part.parameters[parameter.name] = *parameter.tensor;
      }
    }
  }
  return draft;
}

GraphDraft::Part* GraphDraft::Find(const std::string& name) {
  const auto found = std::ranges::find(layers, name, &Part::name);
  return found == layers.end() ? nullptr : &*found;
}

std::string GraphDraft::FreeName(const std::string& wanted) const {
  std::string name = wanted;
  const auto has_it = [&](const auto& x) { return x.name == name; };
  for (int number = 2; std::ranges::any_of(inputs, has_it) ||
                       std::ranges::any_of(states, has_it) ||
                       std::ranges::any_of(layers, has_it);
       ++number) {
    name = absl::StrCat(wanted, "_", number);
  }
  return name;
}

void GraphDraft::Redirect(const std::string& from, const std::string& to) {
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
  const std::string old = from;  // It may be one of those that change.
  for (Part& part : layers) {
    if (part.name != to) std::ranges::replace(part.inputs, old, to);
  }
  for (Output& output : outputs) {
    if (output.value == old) output.value = to;
  }
  for (Memory& state : states) {
    if (state.next == old) state.next = to;
  }
}

absl::StatusOr<Graph> GraphDraft::Build() const {
  GraphBuilder builder;
  for (const auto& [name, shape, type] : inputs)
    RETURN_IF_ERROR(builder.AddInput(name, shape, type).status());
  for (const Memory& state : states)
    RETURN_IF_ERROR(builder.AddState(state.name, state.initial).status());
  ASSIGN_OR_RETURN(const std::vector<size_t> order, RunningOrder(*this));
  for (const size_t index : order) {
    const Part& part = layers[index];
    NodeSpec spec{part.name,       part.layer,       {},
                  part.parameters, part.initializer, part.shared};
    for (const std::string& input : part.inputs) {
      ASSIGN_OR_RETURN(spec.inputs.emplace_back(), builder.Find(input));
    }
    RETURN_IF_ERROR(builder.AddNode(std::move(spec)).status());
  }
  for (const Memory& state : states) {
    ASSIGN_OR_RETURN(const ValueId current, builder.Find(state.name));
    ASSIGN_OR_RETURN(const ValueId next, builder.Find(state.next));
    RETURN_IF_ERROR(builder.SetNextState(current, next));
  }
  for (const Output& output : outputs) {
    ASSIGN_OR_RETURN(const ValueId value, builder.Find(output.value));
    RETURN_IF_ERROR(builder.AddOutput(output.name, value, output.type));
  }
  for (const auto& [key, text] : metadata)
    RETURN_IF_ERROR(builder.SetMetadata(key, text));
  return std::move(builder).Build();
}

}  // namespace reflexd
