#include "core/cpu/ops.h"

#include <algorithm>
#include <utility>

#include "core/cpu/packed_matrix.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/common.h"
#include "core/layers/gru.h"
#include "core/layers/lstm.h"
#include "core/layers/sample_and_squash.h"
#include "core/layers/standardize.h"

namespace reflexd::cpu {
namespace {

using Step = std::function<void(const Frame&)>;

// What binding one op has to work with.
struct Binding {
  const Op& op;
  const Kernels& kernels;
  Program& program;

  absl::StatusOr<Strips> Pack(absl::Span<const float> weights,
                              absl::Span<const float> bias, int gates) const {
    ASSIGN_OR_RETURN(PackedMatrix packed,
                     PackedMatrix::Pack(weights, bias, op.outputs[0].width,
                                        gates, kernels.lanes));
    program.weights.push_back(std::move(packed.memory));
    return packed.strips;
  }

  absl::StatusOr<Cell> PackCell(int gates) const {
    const Node& node = *op.node;
    Cell cell{.hidden = op.outputs[0].width};
    ASSIGN_OR_RETURN(cell.input, Pack(node.parameter(kWeightsInput),
                                      node.parameter(kBiasInput), gates));
    ASSIGN_OR_RETURN(cell.recurrent, Pack(node.parameter(kWeightsHidden),
                                          node.parameter(kBiasHidden), gates));
    return cell;
  }

  // For a kernel whose last arguments are (x, rows, width, y). `call` gets the
  // frame and those four.
  template <typename Call>
  Step OverLines(Call call) const {
    return [call, x = op.inputs[0], y = op.outputs[0],
            lines = op.outputs[0].lines()](const Frame& frame) {
      call(frame, frame.Read(x), frame.rows * lines, y.width, frame.Write(y));
    };
  }
};

absl::StatusOr<Step> Bind(const Combination& layer, const Binding& b) {
  const Node& node = *b.op.node;
  ASSIGN_OR_RETURN(const Strips weights,
                   b.Pack(node.parameter(Combination::kWeights),
                          layer.has_bias() ? node.parameter(Combination::kBias)
                                           : absl::Span<const float>(),
                          1));
  return b.OverLines(
      [weights, f = b.op.fused, dense = b.kernels.dense](
          const Frame&, auto... rest) { dense(weights, f, rest...); });
}

absl::StatusOr<Step> Bind(const Activation& layer, const Binding& b) {
  return b.OverLines([f = layer.nonlinearity(), activate = b.kernels.activate](
                         const Frame&, auto... rest) { activate(f, rest...); });
}

absl::StatusOr<Step> Bind(const Standardize& /*layer*/, const Binding& b) {
  return b.OverLines(
      [offset = b.op.normalizer_offset, features = b.op.outputs[0].width,
       standardize = b.kernels.standardize](const Frame& frame, auto... rest) {
        const float* mean = frame.normalizers + offset;
        standardize(mean, mean + features, rest...);
      });
}

absl::StatusOr<Step> Bind(const Bound& /*layer*/, const Binding& b) {
  return b.OverLines([lower = b.op.node->parameter(Bound::kLower).data(),
                      upper = b.op.node->parameter(Bound::kUpper).data(),
                      bound = b.kernels.bound](const Frame&, auto... rest) {
    bound(lower, upper, rest...);
  });
}

absl::StatusOr<Step> Bind(const SampleAndSquash& /*layer*/, const Binding& b) {
  return b.OverLines([squash = b.kernels.squash](const Frame&, auto... rest) {
    squash(rest...);
  });
}

absl::StatusOr<Step> Bind(const Gru& layer, const Binding& b) {
  ASSIGN_OR_RETURN(const Cell cell, b.PackCell(Gru::kGates));
  return [cell, &op = b.op, fast_tanh = layer.fast_tanh(),
          gru = b.kernels.gru](const Frame& frame) {
    gru(cell, fast_tanh, frame.Read(op.inputs[0]), frame.Read(op.inputs[1]),
        frame.rows, frame.scratch, frame.Write(op.outputs[0]));
  };
}

absl::StatusOr<Step> Bind(const Lstm& /*layer*/, const Binding& b) {
  ASSIGN_OR_RETURN(const Cell cell, b.PackCell(Lstm::kGates));
  return [cell, &op = b.op, lstm = b.kernels.lstm](const Frame& frame) {
    lstm(cell, frame.Read(op.inputs[0]), frame.Read(op.inputs[1]),
         frame.Read(op.inputs[2]), frame.rows, frame.scratch,
         frame.Write(op.outputs[0]), frame.Write(op.outputs[1]));
  };
}

// Calls the Bind above that takes the op's layer.
template <typename L, typename... Others>
absl::StatusOr<Step> BindAny(const Binding& b) {
  if (const L* layer = b.op.As<L>()) return Bind(*layer, b);
  if constexpr (sizeof...(Others) > 0) return BindAny<Others...>(b);
  return absl::UnimplementedError(
      absl::StrFormat("layer %s (%s) has no CPU kernel", Quote(b.op.node->name),
                      b.op.node->layer->type()));
}

}  // namespace

absl::StatusOr<Program> BindOps(const Plan& plan, const Kernels& kernels) {
  Program program;
  for (const Op& op : plan.ops) {
    ASSIGN_OR_RETURN(
        Step step,
        (BindAny<Activation, Bound, Combination, Gru, Lstm, SampleAndSquash,
                 Standardize>({op, kernels, program})));
    program.steps.push_back(std::move(step));
  }
  return program;
}

}  // namespace reflexd::cpu
