#pragma once

#include <string>
#include <vector>

#include "core/formats/checkpoint.h"
#include "core/plan/backend.h"

namespace reflexd {

// The precision in which an example's author computed it.
enum class ExamplePrecision { kFloat32, kBfloat16 };

// How well a graph reproduces an example.
struct Replay {
  // The largest error, as a multiple of what rounding can explain.
  double misfit = 0;
  std::string worst;   // Where that is, with both values.
  std::string notice;  // Set if not all of the example was run.
  Example computed;  // The inputs that were run, with the graph's own outputs.

  // Refuses a misfit above 1, and otherwise passes the notice on.
  absl::Status Accept(std::vector<std::string>& notices) const;
};

// Runs on the CPU, with a bounded amount of work. Fails only for an example
// that is not finite or has the wrong shapes, or a graph that cannot run.
absl::StatusOr<Replay> ReplayExample(
    const Graph& graph, const Example& example,
    ExamplePrecision precision = ExamplePrecision::kFloat32);

// Replays an example that ReplayExample has accepted on the executable that
// will serve it, within what rounding in `precision` can explain. `jumps` says
// for each output whether rounding may move it by a whole step, as it may an
// argmax. A quarter of such an output's values may be off.
absl::StatusOr<Replay> ReplayExampleOn(Executable& executable,
                                       const Example& example,
                                       Precision precision,
                                       const std::vector<bool>& jumps);

}  // namespace reflexd
