#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"

namespace reflexd {

// None, or a name for each element of a row or of its last axis.
using ElementNames = std::vector<std::string>;

// What a graph's metadata says of its ports, beyond their names and shapes.
// docs/models.md lists the entries.
struct Interface {
  static constexpr char kElementsKey[] = "reflexd.elements.";

  // Refuses entries that do not fit the graph.
  static absl::StatusOr<Interface> Of(const Graph& graph);

  std::vector<ElementNames> inputs;  // For each port.
  std::vector<ElementNames> outputs;
  // Of the observation that the model assembles from its ports.
  ElementNames features;
  std::optional<size_t> quaternion;  // The input that must have unit length.
  double control_period = 0;         // Seconds; 0 if unknown.
  // If not 0, the first output is a chunk, with an action for each tick from
  // the observation's on, and this many of them are played.
  int64_t chunk = 0;
  // If not 0, each input's first axis is this many consecutive ticks.
  int64_t observation_history = 0;
};

// "value 3", or "'FL_knee'". `index` may run on through several rows.
std::string ElementText(const ElementNames& names, int64_t index);

}  // namespace reflexd
