#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/graph/graph.h"
#include "core/ops/keyed_noise.h"
#include "core/ops/primitives.h"

namespace reflexd::ops {

// An index into Program::buffers.
using BufferId = int;

// An operand. It has no shape, so reshaping is free.
struct Buffer {
  enum class Kind {
    kValue,        // Batched. Only a loop writes one more than once.
    kInput,        // Batched. `offset` is its port.
    kConstant,     // Shared: a parameter or a table, in `data`.
    kNormalizers,  // Shared, at `offset` in the batch's Normalizers.
    kTotal,        // Shared and writable: a gradient or a batch's statistic.
  };

  Kind kind = Kind::kValue;
  int64_t size = 0;    // Floats in one row, or in all for a shared one.
  int64_t offset = 0;  // For a kValue: in one row's share of the arena.
  std::shared_ptr<const Tensor> data;

  bool shared() const { return kind != Kind::kValue && kind != Kind::kInput; }
};

struct Op {
  Primitive primitive;
  std::vector<BufferId> inputs;
  std::vector<BufferId> outputs;
  const Node* node = nullptr;  // The layer that it is part of, if any.
  int64_t turns = 1;           // Of the loop that repeats it, if any.

  template <typename P>
  const P* As() const {
    return std::get_if<P>(&primitive);
  }
};

// A value that is read at the start of a step and written at its end.
struct Carry {
  BufferId current = 0;
  BufferId next = 0;
};

// A value that no op writes: the host draws it before a step, for each row.
struct Draw {
  BufferId buffer = 0;
  NoiseKind kind = NoiseKind::kNormal;
  uint64_t stream = 0;
};

// One step of a model, in primitives.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<Op> ops;  // In running order.
  // All batched, and in the graph's order. An output or a next state may be
  // any batched buffer, even an input.
  std::vector<BufferId> inputs;
  std::vector<BufferId> outputs;
  std::vector<Carry> states;
  // A row in which one of these is not finite has failed, as by an output.
  std::vector<BufferId> guards;
  std::vector<Draw> draws;
};

// The ops from `begin` up to `end`, which run `turns` times in a row.
//
// A stretch of several turns is a loop. What its turns hand on or collect is in
// values that an op before the loop has written first, so two loops never
// touch. All else that it writes is read only later in the same turn.
struct Stretch {
  size_t begin = 0;
  size_t end = 0;
  int64_t turns = 1;
};

// They cover all ops, in order.
std::vector<Stretch> StretchesOf(const Program& program);

// Calls run(i) each time that op i is due.
template <typename Run>
void ForEachOpRun(const std::vector<Stretch>& stretches, Run run) {
  for (const auto [begin, end, turns] : stretches) {
    for (int64_t turn = 0; turn < turns; ++turn) {
      for (size_t i = begin; i < end; ++i) run(i);
    }
  }
}

}  // namespace reflexd::ops
