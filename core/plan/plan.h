#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/ops/program.h"

namespace reflexd {

// The values of all of a graph's Standardize layers: each one's means, and then
// its scales. They travel with a batch instead of being compiled in, so they
// can change between two steps.
struct Normalizers {
  // Unique in the process: a device keeps its copy until it meets another id.
  uint64_t id = 0;
  std::vector<float> values;

  static Normalizers Of(const Graph& graph);
};

struct PlannedPort {
  int64_t size = 0;  // Values in one row.
  // Set for an input that takes only whole numbers, by its type or as ids.
  bool whole = false;
  float lowest = 0;
  float highest = 0;
  bool uint8 = false;  // Set for an input of that type.
};

// Whether a policy samples its action, or gives the mean or the likeliest one.
enum class Acting { kPlain, kExploring };

// Whether a loop's ops repeat, or each turn has its own. Gradients and exports
// need the second, in which every value is written once.
enum class Loops { kRepeated, kSpelledOut };

// A graph lowered for serving, on any device: unused ops dropped, others fused
// and folded, and every value given a place in one arena. No op mixes rows, and
// none is a gradient. Immutable.
struct Plan {
  std::shared_ptr<const Graph> graph;
  Acting acting = Acting::kPlain;
  ops::Program program;
  std::vector<PlannedPort> inputs;
  std::vector<PlannedPort> outputs;
  // A whole row of the slab: the program's states, one after another.
  std::vector<float> initial_state;
  Normalizers normalizers;   // Those that the graph came with.
  int64_t arena_size = 0;    // Floats for one row.
  int64_t work_per_row = 0;  // Roughly, in multiply-adds.
  int64_t op_runs = 0;       // In a step, counting each turn of a loop.
  bool draws = false;        // Whether its results depend on Batch::step_keys.

  // The floats in one row of all states, all inputs and all outputs.
  int64_t state_size() const { return std::ssize(initial_state); }
  int64_t input_size() const { return TotalSize(inputs); }
  int64_t output_size() const { return TotalSize(outputs); }
  // The floats that are drawn for one row.
  int64_t noise_size() const;

 private:
  static int64_t TotalSize(const std::vector<PlannedPort>& ports) {
    int64_t size = 0;
    for (const PlannedPort& port : ports) size += port.size;
    return size;
  }
};

// Offsets and the arena's size are multiples of this many floats: a cache line.
inline constexpr int64_t kArenaAlignment = 16;
inline constexpr int64_t kMaxArenaSize = int64_t{1} << 28;
inline constexpr int64_t kMaxWorkPerRow = int64_t{1} << 41;
inline constexpr int64_t kMaxOpRuns = int64_t{1} << 22;

absl::StatusOr<std::shared_ptr<const Plan>> MakePlan(
    Graph graph, Acting acting = Acting::kPlain,
    Loops loops = Loops::kRepeated);

// Roughly, in multiply-adds for one row and one turn.
double WorkOf(const ops::Program& program, const ops::Op& op);

}  // namespace reflexd
