#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/layers/activation_function.h"

namespace reflexd {

// Where a value lives while a batch runs.
struct Operand {
  static constexpr int kArena = -1;

  int port = kArena;   // The input port that holds it, or kArena.
  int64_t offset = 0;  // In floats, within one row's share of the arena.
  int64_t size = 0;    // Floats in one row.
  int64_t width = 0;   // The length of the last axis.

  int64_t lines() const { return size / width; }
};

// One node, with what was fused into it. Its outputs never overlap its inputs.
struct Op {
  const Node* node = nullptr;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  // Elementwise, applied to the result. Only a Combination has one.
  Nonlinearity fused;
  // Where a Standardize finds its means, and then its scales, in Normalizers.
  int64_t normalizer_offset = 0;

  // The node's layer, if it is an L.
  template <typename L>
  const L* As() const {
    return node->layer->type() == L::kType
               ? static_cast<const L*>(node->layer.get())
               : nullptr;
  }
};

// A part of a session's row: read into `current` before the first op, and
// written from `next` after the last.
struct StateOperand {
  int64_t row_offset = 0;
  Operand current;
  Operand next;
};

// The values of all of a graph's Standardize layers. They travel with a batch
// instead of being compiled in, so they can change between two steps.
struct Normalizers {
  // Unique in the process: a device keeps its copy until it meets another id.
  uint64_t id = 0;
  std::vector<float> values;

  static Normalizers Of(const Graph& graph);
};

// A graph lowered for running, on any device: unused nodes dropped,
// activations fused, and every value given a place in one arena. Immutable.
struct Plan {
  std::shared_ptr<const Graph> graph;
  std::vector<Op> ops;
  std::vector<Operand> inputs;   // One for each of the graph's input ports.
  std::vector<Operand> outputs;  // An output may be an input, passed through.
  std::vector<StateOperand> states;
  std::vector<float> initial_state;  // A whole row of the slab.
  Normalizers normalizers;           // Those that the graph came with.
  int64_t arena_size = 0;            // Floats for one row.
  int64_t work_per_row = 0;          // Roughly, in multiply-adds.

  // The floats in one row of all states, all inputs and all outputs.
  int64_t state_size() const { return std::ssize(initial_state); }
  int64_t input_size() const { return TotalSize(inputs); }
  int64_t output_size() const { return TotalSize(outputs); }

 private:
  static int64_t TotalSize(const std::vector<Operand>& operands) {
    int64_t size = 0;
    for (const Operand& operand : operands) size += operand.size;
    return size;
  }
};

// Offsets and the arena's size are multiples of this many floats: a cache line.
inline constexpr int64_t kArenaAlignment = 16;
inline constexpr int64_t kMaxArenaSize = int64_t{1} << 28;

absl::StatusOr<std::shared_ptr<const Plan>> MakePlan(Graph graph);

}  // namespace reflexd
