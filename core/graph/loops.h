#pragma once

// A loop is a `loop` layer, a `loop_end` layer, and between them its body: the
// layers that depend on the `loop` layer's outputs. What does not depend on
// them is outside, wherever it is listed, and so runs once.

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"

namespace reflexd {

inline constexpr int64_t kMaxTurns = int64_t{1} << 16;

bool HasLoops(const Graph& graph);

// Refuses a value in a loop, for a reader that is not in that loop.
absl::Status CheckOutsideLoops(const Graph& graph, ValueId value);

// GraphBuilder's rules for loops. It follows a graph as its nodes arrive.
class LoopChecker {
 public:
  // Returns the Value::loop of the outputs of `node`, which are the graph's
  // next values. At a loop's end, it gives each collected output its turns.
  absl::StatusOr<ValueId> Place(const Graph& graph, const Node& node,
                                std::vector<Shape>& outputs);
  absl::Status CheckAllEnded(const Graph& graph) const;

 private:
  struct Open {
    int64_t turns = 0;
    size_t carried = 0;
  };

  absl::Status End(const Graph& graph, const Node& node,
                   std::vector<Shape>& outputs);

  std::map<ValueId, Open> open_;
};

}  // namespace reflexd
