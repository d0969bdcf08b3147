// Layers that reduce along axes.

#include <limits>

#include "core/layers/family.h"

namespace reflexd {
namespace {

using ops::Term;

struct ReduceLayer : Layer {
  using enum ops::Reduce::Method;
  static constexpr char kType[] = "reduce";
  ops::Reduce::Method method;
  Shape axes;
  bool keep_axes;

  explicit ReduceLayer(OptionReader& options)
      : method(static_cast<ops::Reduce::Method>(options.Choice(
            "method", {"sum", "mean", "max", "min", "argmax", "argmin"}))),
        axes(options.Integers("axes", Shape{-1})),
        keep_axes(options.Bool("keep_axes", false)) {
    options.Require(method < kArgMax || axes.size() == 1, "axes",
                    "one axis for argmax and argmin");
  }

  // For each axis, how often it is named.
  std::vector<int> Uses(const Shape& shape) const {
    std::vector<int> uses(shape.size());
    for (const int64_t axis : axes) ++uses[AxisOf(axis, shape)];
    return uses;
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    for (const int64_t axis : axes) RETURN_IF_ERROR(CheckAxis(axis, inputs[0]));
    const std::vector<int> uses = Uses(inputs[0]);
    Shape shape;
    for (size_t axis = 0; axis < uses.size(); ++axis) {
      const int64_t length = inputs[0][axis];
      if (uses[axis] > 1) return Invalid("'axes' names axis %d twice", axis);
      if (uses[axis] == 1 && method >= kMax) {
        RETURN_IF_ERROR(CheckIndexable(length));
      }
      if (uses[axis] == 0 || keep_axes) {
        shape.push_back(uses[axis] == 0 ? length : 1);
      }
    }
    return Signature{{shape}};
  }

  // Neighbouring axes are reduced as one, from the last, so that the first of
  // a tie in row-major order wins.
  Terms Emit(const ops::Operands& in) const override {
    const Shape& shape = in.inputs[0].shape;
    const std::vector<int> uses = Uses(shape);
    Term y = in.inputs[0];
    int64_t inner = 1;
    for (int axis = y.rank() - 1; axis >= 0; --axis) {
      int64_t length = shape[axis];
      if (uses[axis] == 0) {
        inner *= length;
        continue;
      }
      while (axis > 0 && uses[axis - 1] > 0 &&
             CheckIndexable(length * shape[axis - 1]).ok()) {
        length *= shape[--axis];
      }
      y = ReduceAxis(method,
                     Reshape(y, {y.size() / length / inner, length, inner}), 1);
    }
    return {Reshape(y, in.output_shape)};
  }
};

// (x [T, F], [mask [T]]) -> [F]
struct Pool3d : Layer {
  using enum ops::Reduce::Method;
  static constexpr char kType[] = "pool3d";
  bool average;

  explicit Pool3d(OptionReader& options)
      : average(options.Choice("method", {"max", "average"}, 0) == 1) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 2));
    if (inputs[0].size() != 2) {
      return Invalid("it takes [steps, features], not %s",
                     ShapeText(inputs[0]));
    }
    if (inputs.size() == 2 && inputs[1] != Shape{inputs[0][0]}) {
      return Invalid("its mask must have shape [%d] but has %s", inputs[0][0],
                     ShapeText(inputs[1]));
    }
    RETURN_IF_ERROR(CheckIndexable(inputs[0][0]));
    return Signature{{Shape{inputs[0][1]}}};
  }

  Terms Emit(const ops::Operands& in) const override {
    const Term& x = in.inputs[0];
    return {Reshape(in.inputs.size() == 1
                        ? ReduceAxis(average ? kMean : kMax, x, 0)
                        : Masked(x, Reshape(in.inputs[1], {x.shape[0], 1})),
                    in.output_shape)};
  }

  Term Masked(const Term& x, const Term& mask) const {
    const Term zero = Scalar(x, 0);
    const Term one = Scalar(x, 1);
    const Term count = ReduceAxis(kSum, Select(mask, one, zero), 0);
    if (average) {
      return ReduceAxis(kSum, Select(mask, x, zero), 0) /
             Select(count, count, one);
    }
    const Term lowest = Scalar(x, -std::numeric_limits<double>::infinity());
    return Select(count, ReduceAxis(kMax, Select(mask, x, lowest), 0), zero);
  }
};

}  // namespace

std::vector<LayerEntry> ReduceLayers() {
  return Entries<ReduceLayer, Pool3d>();
}

}  // namespace reflexd
