// Layers that move values without computing.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/graph/builder.h"
#include "core/layers/family.h"

namespace reflexd {
namespace {

struct Flat : Layer {
  static constexpr char kType[] = "flat";

  explicit Flat(OptionReader& /*options*/) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    return Signature{{Shape{ElementCount(inputs[0])}}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Reshape(in.inputs[0], {in.inputs[0].size()})};
  }
};

struct ReshapeLayer : Layer {
  static constexpr char kType[] = "reshape";
  Shape shape;

  explicit ReshapeLayer(OptionReader& options)
      : shape(options.Integers("shape")) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    const int64_t size = ElementCount(inputs[0]);
    Shape result = shape;
    const auto open = std::ranges::find(result, -1);
    if (open != result.end()) *open = 1;
    const absl::StatusOr<int64_t> known = CheckedElementCount(result, size);
    if (known.ok() && open != result.end()) *open = size / *known;
    if (!known.ok() || ElementCount(result) != size) {
      return Invalid("shape %s cannot hold the values of its input %s",
                     ShapeText(shape), ShapeText(inputs[0]));
    }
    return Signature{{result}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Reshape(in.inputs[0], in.output_shape)};
  }
};

struct TransposeLayer : Layer {
  static constexpr char kType[] = "transpose";
  Shape axes;

  explicit TransposeLayer(OptionReader& options)
      : axes(options.Integers("axes")) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    Shape shape;
    std::vector<int> uses(inputs[0].size());
    for (const int64_t axis : axes) {
      RETURN_IF_ERROR(CheckAxis(axis, inputs[0]));
      ++uses[AxisOf(axis, inputs[0])];
      shape.push_back(inputs[0][AxisOf(axis, inputs[0])]);
    }
    if (std::ranges::count(uses, 1) != std::ssize(uses)) {
      return Invalid("'axes' %s must name each axis of its input %s once",
                     ShapeText(axes), ShapeText(inputs[0]));
    }
    return Signature{{shape}};
  }

  Terms Emit(const ops::Operands& in) const override {
    std::vector<int> order;
    for (const int64_t axis : axes) {
      order.push_back(AxisOf(axis, in.inputs[0].shape));
    }
    return {Transpose(in.inputs[0], order)};
  }
};

struct SliceLayer : Layer {
  static constexpr char kType[] = "slice";
  int64_t axis;
  int64_t start;
  int64_t count;
  int64_t step;

  explicit SliceLayer(OptionReader& options)
      : axis(options.Integer("axis", -1)),
        start(options.Integer("start", 0)),
        count(options.Integer("count")),
        step(options.Integer("step", 1)) {}

  int64_t First(const Shape& shape) const {
    return start < 0 ? start + shape[AxisOf(axis, shape)] : start;
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    RETURN_IF_ERROR(CheckAxis(axis, inputs[0]));
    RETURN_IF_ERROR(CheckSizeOption("count", count));
    if (step == 0 || std::abs(step) > kMaxValueSize) {
      return Invalid("'step' must be within +-%d and not 0, but is %d",
                     kMaxValueSize, step);
    }
    Shape shape = inputs[0];
    const int64_t first = First(shape);
    const int64_t last = first + (count - 1) * step;
    const int64_t length = std::exchange(shape[AxisOf(axis, shape)], count);
    if (std::min(first, last) < 0 || std::max(first, last) >= length) {
      return Invalid("entries %d to %d do not lie within axis %d of %s", first,
                     last, axis, ShapeText(inputs[0]));
    }
    return Signature{{shape}};
  }

  Terms Emit(const ops::Operands& in) const override {
    const ops::Term& x = in.inputs[0];
    return {Slice(x, AxisOf(axis, x.shape), First(x.shape), count, step)};
  }
};

struct ConcatLayer : Layer {
  static constexpr char kType[] = "concat";
  int64_t axis;

  explicit ConcatLayer(OptionReader& options)
      : axis(options.Integer("axis", -1)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, kMaxNodeInputs));
    RETURN_IF_ERROR(CheckAxis(axis, inputs[0]));
    Shape shape = inputs[0];
    const int along = AxisOf(axis, shape);
    int64_t total = 0;
    for (const Shape& input : inputs) {
      if (input.size() == shape.size()) shape[along] = input[along];
      if (input != shape) {
        return Invalid("its inputs %s and %s must differ only on axis %d",
                       ShapeText(inputs[0]), ShapeText(input), axis);
      }
      total += input[along];
    }
    shape[along] = total;
    return Signature{{shape}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {ops::Concat(in.inputs, AxisOf(axis, in.output_shape))};
  }
};

struct ExpandLayer : Layer {
  static constexpr char kType[] = "expand";
  Shape shape;

  explicit ExpandLayer(OptionReader& options)
      : shape(options.Integers("shape")) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    if (ops::BroadcastShapes(inputs[0], shape) != shape) {
      return Invalid("its input %s does not broadcast to %s",
                     ShapeText(inputs[0]), ShapeText(shape));
    }
    return Signature{{shape}};
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Expand(in.inputs[0], shape)};
  }
};

struct PadLayer : Layer {
  static constexpr char kType[] = "pad";
  Shape before;
  Shape after;
  double value;

  explicit PadLayer(OptionReader& options)
      : before(options.Integers("before")),
        after(options.Integers("after")),
        value(options.Number("value", 0)) {
    options.Require(std::abs(value) <= std::numeric_limits<float>::max(),
                    "value", "within the range of a float");
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
    Shape shape = inputs[0];
    bool fits = before.size() == shape.size() && after.size() == shape.size();
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      fits = before[axis] >= 0 && after[axis] >= 0;
      shape[axis] += before[axis] + after[axis];
    }
    if (fits) return Signature{{shape}};
    return Invalid(
        "'before' and 'after' need a count of 0 or more for each axis of %s",
        ShapeText(inputs[0]));
  }

  Terms Emit(const ops::Operands& in) const override {
    return {Pad(in.inputs[0], before, after, static_cast<float>(value))};
  }
};

}  // namespace

std::vector<LayerEntry> ShapeLayers() {
  return Entries<Flat, ReshapeLayer, TransposeLayer, SliceLayer, ConcatLayer,
                 ExpandLayer, PadLayer>();
}

}  // namespace reflexd
