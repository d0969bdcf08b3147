#include "core/devices/jumps.h"

#include <algorithm>

namespace reflexd {
namespace {

// How a value may differ between two correct devices.
enum class Doubt { kNone, kRounded, kJumps };

// How many of its arguments, from the first on, a function jumps with.
size_t SteepArguments(Nonlinearity f) {
  using enum Function;
  switch (f.function) {
    case kFloor:
    case kTrunc:
    case kRound:
    case kSelect:
      return 1;
    case kFmod:
    case kLess:
    case kLessEqual:
    case kEqual:
      return 2;
    default:
      return 0;
  }
}

// Whether such a function has been fused into a sum.
bool EndsSteeply(const ops::Op& op) {
  if (const auto* dense = op.As<ops::Dense>())
    return SteepArguments(dense->f) > 0;
  const auto* convolution = op.As<ops::Convolution>();
  return convolution != nullptr && SteepArguments(convolution->f) > 0;
}

// How many of the inputs, from the first on, its result `index` jumps with.
size_t SteepInputs(const ops::Op& op, size_t index) {
  if (const auto* reduce = op.As<ops::Reduce>()) {
    return reduce->method >= ops::Reduce::Method::kArgMax ? 1 : 0;
  }
  if (op.As<ops::Pool>() != nullptr) return index == 1 ? 1 : 0;
  const auto* map = op.As<ops::Map>();
  return map == nullptr ? 0 : SteepArguments(map->f);
}

Doubt DoubtOf(const ops::Op& op, size_t index,
              const std::vector<Doubt>& doubts) {
  if (EndsSteeply(op)) return Doubt::kJumps;
  const size_t steep = SteepInputs(op, index);
  const bool exact = steep > 0 || op.As<ops::Rearrange>() != nullptr ||
                     op.As<ops::Lookup>() != nullptr;
  Doubt doubt = exact ? Doubt::kNone : Doubt::kRounded;
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const Doubt input = doubts[op.inputs[i]];
    if (i < steep && input != Doubt::kNone) return Doubt::kJumps;
    doubt = std::max(doubt, input);
  }
  return doubt;
}

}  // namespace

std::vector<bool> OutputsThatJump(const ops::Program& program) {
  std::vector<Doubt> doubts(program.buffers.size());
  for (bool spreading = true; spreading;) {  // Once for each step or turn.
    spreading = false;
    for (const ops::Op& op : program.ops) {
      for (size_t i = 0; i < op.outputs.size(); ++i) {
        Doubt& doubt = doubts[op.outputs[i]];
        const Doubt found = DoubtOf(op, i, doubts);
        spreading |= op.turns > 1 && found > doubt;
        doubt = std::max(doubt, found);
      }
    }
    for (const auto& [current, next] : program.states) {
      spreading |= doubts[next] > doubts[current];
      doubts[current] = std::max(doubts[current], doubts[next]);
    }
  }
  std::vector<bool> jumps;
  for (const ops::BufferId id : program.outputs) {
    jumps.push_back(doubts[id] == Doubt::kJumps);
  }
  return jumps;
}

}  // namespace reflexd
