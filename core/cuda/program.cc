#include "core/cuda/program.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cuda/schedule.h"
#include "core/layers/activation.h"
#include "core/layers/bound.h"
#include "core/layers/combination.h"
#include "core/layers/common.h"
#include "core/layers/gru.h"
#include "core/layers/lstm.h"
#include "core/layers/sample_and_squash.h"
#include "core/layers/standardize.h"

namespace reflexd::cuda {
namespace {

using Floats = absl::Span<const float>;

// Tensor cores want lines of 16-bit numbers in multiples of 16 bytes.
constexpr int kNarrowAlignment = 8;
// A shorter share of a sum does not pay for its shuffle.
constexpr int kLeastTermsPerThread = 8;

// The largest input for which no sum of this layer can overflow.
float SafeInputLimit(Floats weights, Floats bias, int depth) {
  constexpr double kRoom = std::numeric_limits<float>::max() / 2;
  double limit = kRoom;
  for (size_t unit = 0; unit < weights.size() / depth; ++unit) {
    double gain = 0;
    for (const float w : weights.subspan(unit * depth, depth)) {
      gain += std::abs(w);
    }
    const double room = kRoom - (bias.empty() ? 0 : std::abs(bias[unit]) / 2);
    if (gain * limit > room) limit = room / gain;
  }
  return static_cast<float>(limit);
}

class Lowering {
 public:
  Lowering(Kernel kernel, Precision precision, int threads)
      : program_{kernel, precision, threads} {}

  absl::StatusOr<Program> Run(const Plan& plan) && {
    int64_t port = 0;
    for (const Operand& input : plan.inputs) {
      Define(input,
             Emit(Over(input, {.code = Code::kInput, .external = port})));
      port += input.size;
    }
    for (const StateOperand& state : plan.states) {
      Define(state.current,
             Emit(Over(state.current,
                       {.code = Code::kGather, .external = state.row_offset})));
    }
    for (const Op& op : plan.ops) {
      RETURN_IF_ERROR((LowerAny<Activation, Bound, Combination, Gru, Lstm,
                                SampleAndSquash, Standardize>(op)));
    }
    for (const Instruction& check : checks_) Append(check);
    for (const StateOperand& state : plan.states) {
      Append(Reading(state.next,
                     {.code = Code::kScatter, .external = state.row_offset}));
    }
    for (const Operand& output : plan.outputs) {
      Append(Reading(output, {.code = Code::kOutput, .external = port}));
      port += output.size;
    }
    RETURN_IF_ERROR(Schedule(sizes_, program_));
    return std::move(program_);
  }

 private:
  // Calls the Lower below that takes the op's layer.
  template <typename L, typename... Others>
  absl::Status LowerAny(const Op& op) {
    if (const L* layer = op.As<L>()) {
      Define(op.outputs[0], Lower(*layer, op));
      return absl::OkStatus();
    }
    if constexpr (sizeof...(Others) > 0) return LowerAny<Others...>(op);
    return absl::UnimplementedError(
        absl::StrFormat("layer %s (%s) has no GPU kernel; use the device 'cpu'",
                        Quote(op.node->name), op.node->layer->type()));
  }

  // Each returns the value of the op's first output.
  int Lower(const Combination& layer, const Op& op) {
    return Dense(
        op.inputs[0], op.node->parameter(Combination::kWeights),
        layer.has_bias() ? op.node->parameter(Combination::kBias) : Floats(),
        op.fused);
  }

  int Lower(const Activation& layer, const Op& op) {
    const Nonlinearity f = layer.nonlinearity();
    const bool softmax = f.function == ActivationFunction::kSoftmax;
    return Emit(
        Reading(op.inputs[0],
                {.code = softmax ? Code::kSoftmax : Code::kActivate, .f = f}));
  }

  int Lower(const Standardize& /*layer*/, const Op& op) {
    return Emit(Reading(op.inputs[0], {.code = Code::kStandardize,
                                       .external = op.normalizer_offset}));
  }

  int Lower(const Bound& /*layer*/, const Op& op) {
    return Emit(
        Reading(op.inputs[0], {.code = Code::kBound}),
        {op.node->parameter(Bound::kLower), op.node->parameter(Bound::kUpper)});
  }

  int Lower(const SampleAndSquash& /*layer*/, const Op& op) {
    Instruction squash = Reading(op.inputs[0], {.code = Code::kSquash});
    squash.depth = std::exchange(squash.width, squash.width / 2);
    return Emit(squash);
  }

  int Lower(const Gru& layer, const Op& op) {
    Instruction gates = Gates(Code::kGruGates, Gru::kGates, op);
    gates.f.function = layer.fast_tanh() ? ActivationFunction::kFastTanh
                                         : ActivationFunction::kTanh;
    return Emit(gates);
  }

  int Lower(const Lstm& /*layer*/, const Op& op) {
    Instruction gates = Gates(Code::kLstmGates, Lstm::kGates, op);
    gates.out[1] = NewValue(gates.width);
    Define(op.outputs[1], gates.out[1]);
    return Emit(gates);
  }

  // Emits a cell's two products, and returns what is to combine them.
  Instruction Gates(Code code, int count, const Op& op) {
    const Node& node = *op.node;
    Instruction gates = Over(op.outputs[0], {.code = code});
    gates.depth = count * gates.width;
    gates.in[0] = Dense(op.inputs[0], node.parameter(kWeightsInput),
                        node.parameter(kBiasInput), {});
    gates.in[1] = Dense(op.inputs[1], node.parameter(kWeightsHidden),
                        node.parameter(kBiasHidden), {});
    gates.in[2] = Find(op.inputs.back());
    return gates;
  }

  int Dense(const Operand& x, Floats weights, Floats bias, Nonlinearity f) {
    Instruction dense = Reading(x, {.code = Code::kDense, .f = f});
    dense.depth = dense.width;
    dense.width = static_cast<int>(weights.size() / dense.depth);
    if (program_.kernel == Kernel::kSegment) {
      return Product(x, dense, {weights, bias});
    }
    while (dense.split < kWarpSize &&
           dense.width <= program_.threads / (2 * dense.split) &&
           dense.depth >= 2 * dense.split * kLeastTermsPerThread) {
      dense.split *= 2;
    }
    return Emit(dense, {weights, bias});
  }

  int Product(const Operand& x, Instruction product,
              Program::Constants constants) {
    product.code = Code::kProduct;
    Nonlinearity rest = std::exchange(product.f, {});
    if (IsNarrow(program_.precision)) {
      product.depth = (product.depth + kNarrowAlignment - 1) /
                      kNarrowAlignment * kNarrowAlignment;
      product.in[0] = Narrow(x, product.depth);
    } else if (rest.function == ActivationFunction::kRelu) {
      // The epilogue is max(x, 0), which may turn NaN into 0. So the last
      // segment flags the rows whose input could have made one.
      std::swap(product.f, rest);
      const float limit =
          SafeInputLimit(constants.first, constants.second, product.depth);
      checks_.push_back(Reading(x, {.code = Code::kCheck, .limit = limit}));
    }
    const int result = Emit(product, constants);
    if (rest.function == ActivationFunction::kIdentity) return result;
    Instruction activate{.code = Code::kActivate,
                         .lines = product.lines,
                         .width = product.width,
                         .f = rest};
    activate.in[0] = result;
    return Emit(activate);
  }

  int Narrow(const Operand& x, int padded_width) {
    const bool half = program_.precision == Precision::kFp16;
    Instruction narrow =
        Reading(x, {.code = half ? Code::kToHalf : Code::kToBfloat16});
    narrow.depth = std::exchange(narrow.width, padded_width);
    narrow.out[0] = NewValue(x.lines() * padded_width / 2);
    Append(narrow);
    return narrow.out[0];
  }

  static Instruction Over(const Operand& shape, Instruction op) {
    op.lines = static_cast<int>(shape.lines());
    op.width = static_cast<int>(shape.width);
    return op;
  }

  Instruction Reading(const Operand& x, Instruction op) const {
    op.in[0] = Find(x);
    return Over(x, op);
  }

  // Appends `op` with a new value for its result, and returns that.
  int Emit(Instruction op, Program::Constants constants = {}) {
    op.out[0] = NewValue(int64_t{op.lines} * op.width);
    Append(op, constants);
    return op.out[0];
  }

  void Append(const Instruction& op, Program::Constants constants = {}) {
    program_.instructions.push_back(op);
    program_.constants.push_back(constants);
  }

  int NewValue(int64_t size) {
    sizes_.push_back(size);
    return static_cast<int>(sizes_.size()) - 1;
  }

  void Define(const Operand& place, int value) {
    value_at_[{place.port, place.offset}] = value;
  }
  int Find(const Operand& place) const {
    return value_at_.at({place.port, place.offset});
  }

  Program program_;
  std::vector<int64_t> sizes_;  // Of each value, for one row.
  // What each of the plan's places holds at this point of the step.
  std::map<std::pair<int, int64_t>, int> value_at_;
  std::vector<Instruction> checks_;
};

}  // namespace

absl::StatusOr<Program> Lower(const Plan& plan, Kernel kernel,
                              Precision precision, int threads) {
  return Lowering(kernel, precision, threads).Run(plan);
}

}  // namespace reflexd::cuda
