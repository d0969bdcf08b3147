#include "core/cpu/steps.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/cpu/convolution.h"
#include "core/cpu/operations.h"
#include "core/cpu/packed_matrix.h"

namespace reflexd::cpu {
namespace {

using Step = std::function<void(const Frame&)>;

// A Dense takes this many lines at a time, which stay in the cache.
constexpr int64_t kDenseLines = 96;

// What binding one op has to work with.
struct Binding {
  const ops::Program& program;
  const ops::Op& op;
  const Kernels& kernels;
  Storage storage;
  Steps& steps;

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
    ASSIGN_OR_RETURN(PackedMatrix packed,
                     PackedMatrix::Pack(constant(weights), constant(bias),
                                        units, gates, kernels.lanes, storage));
    steps.bytes += packed.memory.bytes();
    steps.weights.push_back(std::move(packed.memory));
    return packed.strips;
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

absl::StatusOr<Step> BindOp(const ops::Dense& op, const Binding& b) {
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

absl::StatusOr<Step> BindOp(const ops::Convolution& op, const Binding& b) {
  ASSIGN_OR_RETURN(PackedConvolution packed,
                   PackedConvolution::Create(op, b.kernels));
  packed.SetWeights(b.kernels, b.constant(1).data());
  b.steps.bytes += packed.bytes();
  b.NeedScratch(packed.scratch_per_row());
  return [packed = std::make_shared<PackedConvolution>(std::move(packed)),
          &program = b.program, &op = b.op](const Frame& frame) {
    packed->Run(CallOf(program, op, frame), frame.context, frame.scratch);
  };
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
  Steps steps;
  for (const ops::Op& op : plan.program.ops) {
    const Binding binding{plan.program, op, kernels, storage, steps};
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
