#include "core/cpu/steps.h"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>

#include "core/base/text.h"
#include "core/cpu/convolution.h"
#include "core/cpu/operations.h"
#include "core/cpu/packed_matrix.h"
#include "core/cpu/unpacked_convolution.h"
#include "core/cpu/winograd_convolution.h"

namespace reflexd::cpu {
namespace {

using Step = std::function<void(const Frame&)>;

// A Dense takes this many lines at a time, which stay in the cache.
constexpr int64_t kDenseLines = 96;

// Of further copies of recurrent weights that are tied while their biases are
// not.
constexpr int64_t kMaxRepeatedBytes = int64_t{1} << 30;

// Winograd's weights are four times as large. Beyond this much of them, a
// model's further convolutions are direct.
constexpr int64_t kMaxWinogradBytes = int64_t{512} << 20;

constexpr ops::BufferId kNoBias = -1;

ops::BufferId InputOr(const ops::Op& op, size_t i, ops::BufferId otherwise) {
  return i < op.inputs.size() ? op.inputs[i] : otherwise;
}

// By the weights and their groups.
template <typename Convolution>
using Twins = std::map<std::pair<ops::BufferId, int64_t>,
                       std::shared_ptr<const Convolution>>;

// What has been packed, for further ops that read the same weights.
struct Packings {
  explicit Packings(const ops::Program& program) {
    std::map<ops::BufferId, ops::BufferId> biases;
    for (const ops::Op& op : program.ops) {
      if (op.As<ops::Dense>() == nullptr) continue;
      const ops::BufferId bias = InputOr(op, 2, kNoBias);
      if (biases.try_emplace(op.inputs[1], bias).first->second != bias)
        with_several_biases.insert(op.inputs[1]);
    }
  }

  std::set<ops::BufferId> with_several_biases;
  // By the weights, their gates and their bias.
  std::map<std::tuple<ops::BufferId, int, ops::BufferId>, Strips> matrices;
  std::set<ops::BufferId> packed;
  int64_t repeated_bytes = 0;
  Twins<PackedConvolution> direct;
  Twins<WinogradConvolution> winograd;
  int64_t winograd_bytes = 0;
};

// What binding one op has to work with.
struct Binding {
  const ops::Program& program;
  const ops::Op& op;
  const Kernels& kernels;
  Storage storage;
  Steps& steps;
  Packings& packings;

  const ops::Buffer& input(size_t i) const {
    return program.buffers[op.inputs[i]];
  }
  const ops::Buffer& output(size_t i) const {
    return program.buffers[op.outputs[i]];
  }

  // Empty for an input that the op does not have.
  absl::Span<const float> constant(size_t i) const {
    if (i >= op.inputs.size()) return {};
    return input(i).data->values;
  }

  absl::StatusOr<Strips> Pack(size_t weights, size_t bias, int64_t units,
                              int gates) const {
    const std::tuple key(op.inputs[weights], gates, InputOr(op, bias, kNoBias));
    const auto found = packings.matrices.find(key);
    if (found != packings.matrices.end()) return found->second;
    ASSIGN_OR_RETURN(PackedMatrix packed,
                     PackedMatrix::Pack(constant(weights), constant(bias),
                                        units, gates, kernels.lanes, storage));
    steps.bytes += packed.memory.bytes();
    if (!packings.packed.insert(op.inputs[weights]).second)
      packings.repeated_bytes += packed.memory.bytes();
    if (packings.repeated_bytes > kMaxRepeatedBytes) {
      return Invalid(
          "recurrent layers that share their weights but not their biases need "
          "more than the limit of %s; tie the biases too",
          FormatBytes(kMaxRepeatedBytes));
    }
    steps.weights.push_back(std::move(packed.memory));
    return packings.matrices[key] = packed.strips;
  }

  void NeedScratch(int64_t floats) const {
    steps.scratch_per_row = std::max(steps.scratch_per_row, floats);
  }
};

ops::Invocation CallOf(const ops::Program& program, const ops::Op& op,
                       const Frame& frame) {
  ops::Argument* argument = frame.arguments;
  for (const ops::BufferId id : op.inputs) {
    const ops::Buffer& buffer = program.buffers[id];
    const float* data = !buffer.shared() ? frame.Read(buffer)
                        : buffer.data != nullptr
                            ? buffer.data->values.data()
                            : frame.normalizers + buffer.offset;
    // An input is only read.
    *argument++ = {const_cast<float*>(data), buffer.size, buffer.shared()};
  }
  for (const ops::BufferId id : op.outputs) {
    const ops::Buffer& buffer = program.buffers[id];
    *argument++ = {frame.Write(buffer), buffer.size};
  }
  return {frame.rows,
          {frame.arguments, op.inputs.size()},
          {frame.arguments + op.inputs.size(), op.outputs.size()}};
}

void RunLargeDense(const ops::Dense& op, const Strips& weights, const float* x,
                   int64_t lines, float* y, const Context& context) {
  const int64_t columns = 12 * context.kernels.lanes;
  const int64_t across = PiecesOf(op.width, columns);
  const int64_t height =
      RoundUp(PiecesOf(lines, PiecesOf(lines, kDenseLines)), 4);
  context.Split(
      PiecesOf(lines, height) * across, height * op.depth * op.width / across,
      [&](int64_t item, int64_t end) {
        for (; item < end; ++item) {
          const int64_t line = item / across * height;
          const int64_t first = item % across * columns;
          context.kernels.dense(weights, op.f, x + line * op.depth,
                                std::min(height, lines - line), op.width, first,
                                std::min(columns, op.width - first),
                                y + line * op.width);
        }
      });
}

// A packed matrix holds its bias, so one that meets several is packed with
// none.
absl::StatusOr<Step> BindWithOwnBias(const ops::Dense& op, const Binding& b) {
  ASSIGN_OR_RETURN(const Strips weights,
                   b.Pack(1, b.op.inputs.size(), op.width, 1));
  return [op, weights, bias = b.constant(2), x = b.input(0),
          y = b.output(0)](const Frame& frame) {
    const int64_t lines = frame.rows * op.lines;
    float* sums = frame.Write(y);
    RunLargeDense({op.lines, op.depth, op.width}, weights, frame.Read(x), lines,
                  sums, frame.context);
    const MapTile tile{
        sums, op.width, lines, op.width, {{sums, op.width}, {bias.data(), 0}}};
    if (!bias.empty()) frame.context.kernels.map({Function::kAdd}, tile);
    frame.context.kernels.map(op.f, {sums, 0, 1, lines * op.width, {{sums}}});
  };
}

absl::StatusOr<Step> BindOp(const ops::Dense& op, const Binding& b) {
  if (b.packings.with_several_biases.contains(b.op.inputs[1]))
    return BindWithOwnBias(op, b);
  ASSIGN_OR_RETURN(const Strips weights, b.Pack(1, 2, op.width, 1));
  return [op, weights, x = b.input(0), y = b.output(0),
          dense = b.kernels.dense](const Frame& frame) {
    const int64_t lines = frame.rows * op.lines;
    if (lines <= kDenseLines &&
        lines * op.depth * op.width < frame.context.shared_work) {
      dense(weights, op.f, frame.Read(x), lines, op.width, 0, op.width,
            frame.Write(y));
    } else {
      RunLargeDense(op, weights, frame.Read(x), lines, frame.Write(y),
                    frame.context);
    }
  };
}

absl::StatusOr<Step> BindOp(const ops::Cell& op, const Binding& b) {
  const size_t weights = b.op.inputs.size() - 4;
  Cell cell{.hidden = op.gates.hidden};
  ASSIGN_OR_RETURN(cell.input,
                   b.Pack(weights, weights + 2, cell.hidden, op.gates.count()));
  ASSIGN_OR_RETURN(cell.recurrent, b.Pack(weights + 1, weights + 3, cell.hidden,
                                          op.gates.count()));
  b.NeedScratch(kCellScratch);
  if (op.gates.kind == ops::Gates::Kind::kLstm) {
    return [cell, x = b.input(0), h = b.input(1), c = b.input(2),
            next_h = b.output(0), next_c = b.output(1),
            lstm = b.kernels.lstm](const Frame& frame) {
      lstm(cell, frame.Read(x), frame.Read(h), frame.Read(c), frame.rows,
           frame.scratch, frame.Write(next_h), frame.Write(next_c));
    };
  }
  return
      [cell, x = b.input(0), h = b.input(1), next_h = b.output(0),
       gru = b.kernels.gru,
       fast = op.gates.kind == ops::Gates::Kind::kFastGru](const Frame& frame) {
        gru(cell, fast, frame.Read(x), frame.Read(h), frame.rows, frame.scratch,
            frame.Write(next_h));
      };
}

template <typename Convolution>
Step StepOf(std::shared_ptr<const Convolution> convolution, const Binding& b) {
  b.NeedScratch(convolution->scratch_per_row());
  return [convolution = std::move(convolution), &program = b.program,
          &op = b.op](const Frame& frame) {
    convolution->Run(CallOf(program, op, frame), frame.context, frame.scratch);
  };
}

template <typename Convolution>
absl::StatusOr<Step> BindPacked(const ops::Convolution& op, const Binding& b,
                                Twins<Convolution>& twins) {
  auto& twin = twins[{b.op.inputs[1], op.groups}];
  ASSIGN_OR_RETURN(
      Convolution made,
      Convolution::OfConstant(op, b.kernels, b.constant(1).data(), twin.get()));
  const auto packed = std::make_shared<const Convolution>(std::move(made));
  if (twin == nullptr) {
    twin = packed;
    b.steps.bytes += packed->bytes();
  }
  return StepOf(packed, b);
}

absl::StatusOr<Step> BindOp(const ops::Convolution& op, const Binding& b) {
  if (UnpackedConvolution::Suits(op))
    return StepOf(std::make_shared<const UnpackedConvolution>(op), b);
  Packings& packings = b.packings;
  if (!WinogradConvolution::Suits(op))
    return BindPacked(op, b, packings.direct);
  if (!packings.winograd.contains({b.op.inputs[1], op.groups})) {
    const int64_t bytes =
        WinogradConvolution::PackedSize(op) * int64_t{sizeof(float)};
    if (packings.winograd_bytes + bytes > kMaxWinogradBytes)
      return BindPacked(op, b, packings.direct);
    packings.winograd_bytes += bytes;
  }
  return BindPacked(op, b, packings.winograd);
}

// For the primitives that have nothing to prepare.
template <typename P>
absl::StatusOr<Step> BindOp(const P& primitive, const Binding& b) {
  if constexpr (requires(ops::Invocation call, Context context) {
                  Run(primitive, call, context);
                }) {
    return [&primitive, &program = b.program, &op = b.op](const Frame& frame) {
      Run(primitive, CallOf(program, op, frame), frame.context);
    };
  } else {
    return absl::InternalError("a plan holds an op that only training uses");
  }
}

}  // namespace

absl::StatusOr<Steps> Steps::Bind(const Plan& plan, const Kernels& kernels,
                                  Storage storage) {
  Steps steps{.stretches = ops::StretchesOf(plan.program)};
  Packings packings(plan.program);
  for (const ops::Op& op : plan.program.ops) {
    const Binding binding{plan.program, op, kernels, storage, steps, packings};
    ASSIGN_OR_RETURN(Step step, std::visit(
                                    [&](const auto& primitive) {
                                      return BindOp(primitive, binding);
                                    },
                                    op.primitive));
    steps.in_order.push_back(std::move(step));
    steps.most_arguments =
        std::max(steps.most_arguments, op.inputs.size() + op.outputs.size());
  }
  return steps;
}

}  // namespace reflexd::cpu
