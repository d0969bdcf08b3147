#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"

namespace reflexd {

// Floats in the tables that layers compute for themselves, such as masks.
inline constexpr int64_t kMaxTableValues = int64_t{1} << 27;

struct LoweringOptions {
  // Whether gradients will be taken.
  bool differentiable = false;
  // Whether a node is in training mode; none is if this is unset.
  std::function<bool(const Node&)> training;
  // Adds a last input of one value. Where it is not 0, the row's step starts
  // from the initial state.
  bool resets = false;
  // If set, it sees each result of each node, and may put another in its place.
  std::function<void(const ops::Operands&, ValueId, ops::Term&)> result;
  // Whether layers that may sample do so.
  bool explores = false;
  // Whether the caller fills the program's draws. If not, a layer that draws is
  // refused.
  bool may_draw = false;
  Loops loops = Loops::kSpelledOut;
};

// A graph in primitives, just as its layers emit them. It refers to the graph's
// nodes, which must outlive it.
struct Lowered {
  ops::Program program;
  std::vector<std::vector<ops::BufferId>> parameters;  // For each node.
  std::vector<ops::BufferId> initial_states;           // Shared.
};

absl::StatusOr<Lowered> LowerGraph(const Graph& graph,
                                   const LoweringOptions& options = {});

}  // namespace reflexd
