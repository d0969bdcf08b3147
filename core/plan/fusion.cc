#include "core/plan/fusion.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/ops/emitter.h"

namespace reflexd {
namespace {

using ops::Buffer;
using ops::BufferId;
using ops::Op;

// How often each buffer is read after the last op.
std::vector<int> FinalReads(const ops::Program& program) {
  std::vector<int> reads(program.buffers.size());
  for (const BufferId output : program.outputs) ++reads[output];
  for (const BufferId guard : program.guards) ++reads[guard];
  for (const ops::Carry& state : program.states) ++reads[state.next];
  return reads;
}

// A Dense or a Convolution. Both take (x, weights, [bias]).
struct LinearOp {
  explicit LinearOp(Op& linear)
      : op(linear), convolution(std::get_if<ops::Convolution>(&op.primitive)) {
    if (auto* dense = std::get_if<ops::Dense>(&op.primitive)) {
      f = &dense->f;
      width = dense->width;
    } else if (convolution != nullptr) {
      f = &convolution->f;
      width = convolution->filters;
    }
  }

  bool open() const {
    return f != nullptr && f->function == Function::kIdentity;
  }
  bool has_residual() const {
    return convolution != nullptr && convolution->residual;
  }

  Op& op;
  ops::Convolution* convolution;
  Nonlinearity* f = nullptr;
  int64_t width = 0;
};

// Whether input `i` of `map` is a constant with a value for each of `width`
// features.
bool IsPerFeature(const ops::Program& program, const Op& op, size_t i,
                  int64_t width) {
  const ops::Map& map = *op.As<ops::Map>();
  const Buffer& buffer = program.buffers[op.inputs[i]];
  return buffer.kind == Buffer::Kind::kConstant && buffer.size == width &&
         (width == 1 ||
          (map.extents.back() == width && map.strides[i].back() == 1));
}

// A scaled copy of weights. Each has at most one, however many ops read it.
struct ScaledWeights {
  BufferId scale = 0;
  BufferId result = 0;
};
using ScaledCopies = std::map<BufferId, ScaledWeights>;

std::optional<BufferId> Scaled(ops::Program& program, BufferId weights,
                               BufferId scale, ScaledCopies& copies) {
  const std::vector<float>& gains = program.buffers[scale].data->values;
  if (const auto copy = copies.find(weights); copy != copies.end()) {
    if (program.buffers[copy->second.scale].data->values != gains) return {};
    return copy->second.result;
  }
  Tensor scaled = *program.buffers[weights].data;
  const size_t depth = scaled.values.size() / gains.size();
  for (size_t unit = 0; unit < gains.size(); ++unit) {
    for (size_t k = 0; k < depth; ++k)
      scaled.values[unit * depth + k] *= gains[unit];
  }
  const BufferId result =
      ops::Emitter(program).Constant(std::move(scaled)).buffer;
  copies[weights] = {scale, result};
  return result;
}

// Makes `linear` compute its result times `scale`, plus `shift`, if it can.
bool Fold(ops::Program& program, LinearOp& linear, BufferId scale,
          BufferId shift, ScaledCopies& copies) {
  const auto data = [&](BufferId id) { return program.buffers[id].data; };
  std::vector<BufferId>& inputs = linear.op.inputs;
  const std::optional<BufferId> weights =
      Scaled(program, inputs[1], scale, copies);
  if (!weights) return false;
  Tensor bias = *data(shift);
  for (int64_t unit = 0; inputs.size() > 2 && unit < linear.width; ++unit) {
    bias.values[unit] +=
        data(scale)->values[unit] * data(inputs[2])->values[unit];
  }
  inputs = {inputs[0], *weights,
            ops::Emitter(program).Constant(std::move(bias)).buffer};
  if (linear.convolution != nullptr) linear.convolution->bias = true;
  return true;
}

// Makes `linear` do the work of `next`, whose input number `i` is its result.
bool Absorb(ops::Program& program, LinearOp linear, const Op& next, size_t i,
            Fusion fusion, ScaledCopies& copies) {
  const Nonlinearity f = next.As<ops::Map>()->f;
  const auto size = [&](BufferId id) { return program.buffers[id].size; };
  const int64_t result = size(next.outputs[0]);
  if (!linear.open() || size(next.inputs[i]) != result) return false;
  if (fusion == Fusion::kRelu && f.function != Function::kRelu) return false;
  if (ArityOf(f.function) == 1) {
    *linear.f = f;
    return true;
  }
  if (linear.has_residual()) return false;
  if (f.function == Function::kMultiplyAdd && i == 0 &&
      IsPerFeature(program, next, 1, linear.width) &&
      IsPerFeature(program, next, 2, linear.width)) {
    return Fold(program, linear, next.inputs[1], next.inputs[2], copies);
  }
  if (f.function != Function::kAdd || linear.convolution == nullptr) {
    return false;
  }
  const BufferId other = next.inputs[1 - i];
  if (size(other) != result || program.buffers[other].shared()) return false;
  linear.convolution->residual = true;
  linear.op.inputs.push_back(other);
  return true;
}

}  // namespace

void DropUnusedOps(ops::Program& program) {
  std::vector<int> reads = FinalReads(program);
  std::vector<std::vector<const Op*>> writers(reads.size());
  for (const Op& op : program.ops) {
    for (const BufferId output : op.outputs) writers[output].push_back(&op);
  }
  // In a loop, an op may need what a later one wrote in the turn before.
  std::vector<BufferId> waiting;
  for (BufferId id = 0; id < std::ssize(reads); ++id) {
    if (reads[id] > 0) waiting.push_back(id);
  }
  while (!waiting.empty()) {
    const BufferId id = waiting.back();
    waiting.pop_back();
    for (const Op* writer : writers[id]) {
      for (const BufferId input : writer->inputs) {
        if (reads[input]++ == 0) waiting.push_back(input);
      }
    }
  }
  std::erase_if(program.ops, [&](const Op& op) {
    return std::ranges::none_of(op.outputs,
                                [&](BufferId id) { return reads[id] > 0; });
  });
  std::erase_if(program.draws,
                [&](const ops::Draw& draw) { return reads[draw.buffer] == 0; });
}

void Fuse(ops::Program& program, Fusion fusion) {
  std::vector<int> reads = FinalReads(program);
  for (const Op& op : program.ops) {
    for (const BufferId input : op.inputs) ++reads[input];
  }
  ScaledCopies copies;
  std::vector<Op*> producers(reads.size());
  for (Op& op : program.ops) {
    for (size_t i = 0; op.As<ops::Map>() != nullptr && i < op.inputs.size();
         ++i) {
      Op* producer = producers[op.inputs[i]];
      if (producer == nullptr || reads[op.inputs[i]] != 1 ||
          producer->turns != op.turns ||
          !Absorb(program, LinearOp(*producer), op, i, fusion, copies)) {
        continue;
      }
      // It takes the later place, by which a residual has been computed.
      producer->outputs = op.outputs;
      op = std::exchange(*producer, {});
    }
    for (const BufferId output : op.outputs) producers[output] = &op;
  }
  std::erase_if(program.ops, [](const Op& op) { return op.outputs.empty(); });
}

}  // namespace reflexd
