// Layers that combine several inputs, the constants that they take, and the
// check on what they give.

#include "core/graph/builder.h"
#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

struct Add : Layer {
  static constexpr char kType[] = "add";

  explicit Add(OptionReader& /*options*/) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, kMaxNodeInputs));
    for (const Shape& shape : inputs) {
      if (shape == inputs[0]) continue;
      return Invalid(
          "its inputs have shapes %s and %s; to broadcast, use 'arithmetic'",
          ShapeText(inputs[0]), ShapeText(shape));
    }
    return Signature{{inputs[0]}};
  }

  Terms Emit(const ops::Operands& in) const override {
    Term sum = in.inputs[0];
    for (size_t i = 1; i < in.inputs.size(); ++i) sum = sum + in.inputs[i];
    return {sum};
  }
};

struct Arithmetic : Layer {
  static constexpr char kType[] = "arithmetic";
  // The last is made from fmod.
  static constexpr Function kFunctions[] = {
      Function::kAdd,     Function::kSubtract, Function::kMultiply,
      Function::kDivide,  Function::kPower,    Function::kMinimum,
      Function::kMaximum, Function::kLess,     Function::kLessEqual,
      Function::kEqual,   Function::kFmod,     Function::kFmod};
  size_t operation;

  explicit Arithmetic(OptionReader& options)
      : operation(options.Choice(
            "operation",
            {"add", "subtract", "multiply", "divide", "power", "minimum",
             "maximum", "less", "less_equal", "equal", "fmod", "remainder"})) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, 2));
    ASSIGN_OR_RETURN(Shape shape, Broadcast(inputs));
    return Signature{{std::move(shape)}};
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term y = ops::Apply(kFunctions[operation], in.inputs);
    if (operation + 1 < std::size(kFunctions)) return {y};
    const Term& divisor = in.inputs[1];
    const Term zero = Scalar(y, 0);
    const Term opposed =
        Select(Less(divisor, zero), Less(zero, y), Less(y, zero));
    return {Select(opposed, y + divisor, y)};
  }
};

struct SelectLayer : Layer {
  static constexpr char kType[] = "select";

  explicit SelectLayer(OptionReader& /*options*/) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 3, 3));
    ASSIGN_OR_RETURN(Shape shape, Broadcast(inputs));
    return Signature{{std::move(shape)}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {ops::Apply(Function::kSelect, in.inputs)};
  }
};

struct MatMulLayer : Layer {
  static constexpr char kType[] = "matmul";

  explicit MatMulLayer(OptionReader& /*options*/) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, 2));
    const Shape& a = inputs[0];
    const Shape& b = inputs[1];
    if (a.size() < 2 || b.size() < 2 || a.back() != b[b.size() - 2]) {
      return Invalid("it takes [..., M, K] and [..., K, N], not %s and %s",
                     ShapeText(a), ShapeText(b));
    }
    ASSIGN_OR_RETURN(const Shape leading,
                     Broadcast({Shape(a.begin(), a.end() - 2),
                                Shape(b.begin(), b.end() - 2)}));
    const auto matrices = [&](int64_t rows, int64_t columns) {
      Shape shape = leading;
      shape.insert(shape.end(), {rows, columns});
      return shape;
    };
    const int64_t m = a[a.size() - 2];
    RETURN_IF_ERROR(CheckInnerShape("broadcast", matrices(m, a.back())));
    if (ElementCount(b) > a.back() * b.back()) {
      RETURN_IF_ERROR(
          CheckInnerShape("broadcast", matrices(a.back(), b.back())));
    }
    return Signature{{matrices(m, b.back())}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Multiply(in.inputs[0], in.inputs[1])};
  }
};

struct Constant : Layer {
  static constexpr char kType[] = "constant";
  Shape shape;
  bool trained;

  explicit Constant(OptionReader& options)
      : shape(options.Integers("shape")),
        trained(options.Bool("trained", false)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 0, 0));
    return Signature{{shape},
                     {{.name = "value",
                       .shape = shape,
                       .trained = trained,
                       .may_be_infinite = !trained}}};
  }

  Terms Emit(const ops::Operands& in) const override { return in.parameters; }
};

struct RangeCheck : Layer {
  static constexpr char kType[] = "range_check";
  double lowest;
  double highest;

  explicit RangeCheck(OptionReader& options)
      : lowest(options.Number("lowest")), highest(options.Number("highest")) {
    options.Require(lowest >= -kLargestWhole && lowest <= highest, "lowest",
                    "from -2^24 to 'highest'");
    options.Require(highest <= kLargestWhole, "highest", "at most 2^24");
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    return Signature{{inputs[0]}};
  }

  // A value outside the range becomes an index outside a table of one zero.
  // That fails the row on every device, and in an exported model too.
  Terms Emit(const ops::Operands& in) const override {
    const Term x = Reshape(in.inputs[0], {in.inputs[0].size()});
    const Term nearest =
        Clamp(x, static_cast<float>(lowest), static_cast<float>(highest));
    const Term outside = 1 - ops::Apply(Function::kEqual, {x, nearest});
    const Term zero = in.emitter.Constant(Tensor::Filled({1}, 0));
    return {Reshape(x + Take(zero, 0, outside, {}), in.output_shape)};
  }
};

}  // namespace

std::vector<LayerEntry> ArithmeticLayers() {
  return Entries<Add, Arithmetic, SelectLayer, MatMulLayer, Constant,
                 RangeCheck>();
}

}  // namespace reflexd
