#include "core/graph/loops.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

bool HasLoops(const Graph& graph) {
  return std::ranges::any_of(
      graph.values(), [](const Value& value) { return value.loop != kNoLoop; });
}

absl::StatusOr<ValueId> LoopChecker::Place(const Graph& graph, const Node& node,
                                           std::vector<Shape>& outputs) {
  const int64_t turns = node.layer->turns();
  ValueId loop = kNoLoop;
  for (const ValueId input : node.inputs) {
    const ValueId own = graph.values()[input].loop;
    if (own == kNoLoop) continue;
    if (!open_.contains(own)) RETURN_IF_ERROR(CheckOutsideLoops(graph, input));
    if (turns > 0 || (loop != kNoLoop && loop != own)) {
      return Invalid(
          "it would be in loop %s and in another, and loops cannot nest; end "
          "the first, or spell one of them out",
          Quote(graph.values()[own].name));
    }
    loop = own;
  }
  if (node.layer->ends_loop()) {
    RETURN_IF_ERROR(End(graph, node, outputs));
    return kNoLoop;
  }
  if (turns > 0) {
    loop = static_cast<ValueId>(graph.values().size());
    open_[loop] = {turns, node.inputs.size()};
  }
  return loop;
}

absl::Status LoopChecker::End(const Graph& graph, const Node& node,
                              std::vector<Shape>& outputs) {
  const auto loop = open_.extract(node.inputs[0]);
  if (!loop) return Invalid("its first input must be the loop that it ends");
  const auto [turns, carried] = loop.mapped();
  if (outputs.size() < carried) {
    return Invalid("its loop carries %d values, and it has next values for %d",
                   carried, outputs.size());
  }
  for (size_t i = 0; i < carried; ++i) {
    const Value& current = graph.values()[loop.key() + 1 + i];
    if (outputs[i] == current.shape) continue;
    return Invalid("%s has shape %s but its next value %s has %s",
                   Quote(current.name), ShapeText(current.shape),
                   Quote(graph.values()[node.inputs[1 + i]].name),
                   ShapeText(outputs[i]));
  }
  for (size_t i = carried; i < outputs.size(); ++i)
    outputs[i].insert(outputs[i].begin(), turns);
  return absl::OkStatus();
}

absl::Status CheckOutsideLoops(const Graph& graph, ValueId value) {
  const ValueId loop = graph.values()[value].loop;
  if (loop == kNoLoop) return absl::OkStatus();
  return Invalid(
      "%s has a value in each turn of loop %s, so only that loop can read it; "
      "carry or collect it, and read the output of the loop_end",
      Quote(graph.values()[value].name), Quote(graph.values()[loop].name));
}

absl::Status LoopChecker::CheckAllEnded(const Graph& graph) const {
  if (open_.empty()) return absl::OkStatus();
  return Invalid("loop %s has no loop_end",
                 Quote(graph.values()[open_.begin()->first].name));
}

}  // namespace reflexd
