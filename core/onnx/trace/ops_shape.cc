// Operators that make constants, or rearrange, cut and join tensors.

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref Stored(Program& p, const Attribute& attribute) {
  if (!attribute.tensor) Refuse("attribute 'value' must be a tensor");
  const StoredTensor& tensor = *attribute.tensor;
  if (!tensor.values) Refuse("%s", tensor.problem);
  return p.Constant(tensor.type, tensor.shape, tensor.values);
}

Ref Constant(Program& p, NodeReader& node) {
  if (const Attribute* value = node.Find("value")) return Stored(p, *value);
  if (node.Find("value_float")) return p.Scalar(node.Float("value_float", 0));
  if (node.Find("value_int")) {
    return p.Reshape(p.List({node.Int("value_int")}), {});
  }
  if (const Attribute* list = node.Find("value_ints"))
    return p.List(list->ints);
  if (const Attribute* list = node.Find("value_floats")) {
    return p.Floats({std::ssize(list->floats)},
                    [&](int64_t i) { return list->floats[i]; });
  }
  Refuse("only constants of numbers are supported");
}

Ref ConstantOfShape(Program& p, NodeReader& node) {
  const Attribute* value = node.Find("value");
  return p.Expand(value ? p.Reshape(Stored(p, *value), {}) : p.Scalar(0),
                  node.KnownInts(0));
}

Ref Range(Program& p, NodeReader& node) {
  node.Ignore({"stash_type"});
  const Type type = node.Known(0)->type;
  // The span may not fit a narrow type.
  const auto widened = [&](size_t input) {
    return p.Cast(p.Reshape(node.Known(input), {}),
                  type == Type::kFloat ? type : Type::kInt64);
  };
  const Ref start = widened(0);
  const Ref step = widened(2);
  const Ref span = p.Sub(widened(1), start);
  const auto number = [](Ref x) {
    return x->type == Type::kFloat ? double{x->at(0)}
                                   : static_cast<double>(x->values->ints[0]);
  };
  const double count = std::max(std::ceil(number(span) / number(step)), 0.0);
  if (!(count <= kMaxValueSize)) {
    Refuse("it makes more than the limit of %d values", kMaxValueSize);
  }
  const Ref places =
      p.Integers({static_cast<int64_t>(count)}, [](int64_t i) { return i; });
  return p.Cast(p.Add(start, p.Mul(places, step)), type);
}

// As a slice's bound: it may count from the end, and is clamped.
int64_t Bound(int64_t index, int64_t length, int64_t least, int64_t most) {
  return std::max(least, std::min(index < 0 ? index + length : index, most));
}

Ref ShapeOf(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t rank = x->rank();
  const int64_t start = Bound(node.Int("start", 0), rank, 0, rank);
  const int64_t end = Bound(node.Int("end", rank), rank, start, rank);
  return p.List({x->shape.begin() + start, x->shape.begin() + end});
}

Ref Reshape(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  Shape shape = node.KnownInts(1);
  const bool copies_zeros = node.Int("allowzero", 0) == 0;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && copies_zeros) {
      shape[axis] = x->shape[Axis(axis, x->rank())];
    }
  }
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = x->size() /
            std::max<int64_t>(1, CheckedSize(shape, kMaxParameterCount));
  }
  return p.Reshape(x, shape);
}

Ref Flatten(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  int64_t axis = node.Int("axis", 1);
  if (axis != x->rank()) axis = Axis(axis, x->rank());
  return p.Reshape(
      x, {Product(x->shape, 0, axis), Product(x->shape, axis, x->rank())});
}

Ref Squeeze(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ints axes =
      Axes(node.ListOrInput("axes", 1).value_or(Ints()), x->rank());
  Shape shape;
  for (int64_t axis = 0; axis < x->rank(); ++axis) {
    const bool dropped =
        axes.empty() ? x->shape[axis] == 1 : Contains(axes, axis);
    if (!dropped) shape.push_back(x->shape[axis]);
  }
  return p.Reshape(x, shape);
}

Ref WithUnitAxes(Program& p, Ref x, Ints axes) {
  CheckedSize(Shape(axes.size(), 1), 1);  // Refuses too many.
  axes = Axes(axes, x->rank() + std::ssize(axes));
  std::ranges::sort(axes);
  Shape shape = x->shape;
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return p.Reshape(x, shape);
}

Ref Unsqueeze(Program& p, NodeReader& node) {
  const std::optional<Ints> axes = node.ListOrInput("axes", 1);
  if (!axes) Refuse("it has no axes");
  return WithUnitAxes(p, node.Input(0), *axes);
}

Ref Transpose(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  Ints reversed = Iota(x->rank());
  std::ranges::reverse(reversed);
  return p.Transpose(x, node.List("perm", reversed));
}

Ref Slice(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  const Ints starts = node.ListOrInput("starts", 1).value_or(Ints());
  const Ints ends = node.ListOrInput("ends", 2).value_or(Ints());
  const size_t count = starts.size();
  const Ints axes =
      Axes(node.ListOrInput("axes", 3).value_or(Iota(std::ssize(starts))),
           x->rank());
  const Ints steps = node.ListOrInput("steps", 4).value_or(Ints(count, 1));
  if (count == 0 || ends.size() != count || axes.size() != count ||
      steps.size() != count || Contains(steps, 0)) {
    Refuse("it needs a start, an end and a step other than 0 for each axis");
  }
  for (size_t i = 0; i < count; ++i) {
    const int64_t length = x->shape[axes[i]];
    if (length == 0) continue;
    const int64_t step = std::clamp(steps[i], -length, length);
    const int64_t back = step < 0 ? 1 : 0;
    const int64_t start = Bound(starts[i], length, 0, length - back);
    const int64_t end = Bound(ends[i], length, -back, length - back);
    const int64_t span = std::max<int64_t>(0, back ? start - end : end - start);
    x = p.Slice(x, axes[i], start, (span + std::abs(step) - 1) / std::abs(step),
                step);
  }
  return x;
}

Ref Split(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", 0), x->rank());
  const int64_t count = std::max<int64_t>(1, node.output_count());
  std::optional<Ints> sizes = node.ListOrInput("split", 1);
  if (!sizes) {
    sizes = EvenSizes(x->shape[axis], (x->shape[axis] + count - 1) / count);
  }
  if (std::ssize(*sizes) != count || node.Int("num_outputs", count) != count) {
    Refuse("it has %d outputs for %d parts", count, sizes->size());
  }
  const Refs parts = Cut(p, x, axis, *sizes);
  node.further_outputs.assign(parts.begin() + 1, parts.end());
  return parts[0];
}

Ref Concat(Program& p, NodeReader& node) {
  const Refs parts = node.AllInputs();
  const int64_t rank = std::ranges::max(parts, {}, &Term::rank)->rank();
  return p.Concat(parts, Axis(node.Int("axis"), rank));
}

Ref Tile(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  const Ints repeats = node.KnownInts(1);
  if (std::ssize(repeats) != x->rank())
    Refuse("it needs a count for each axis");
  for (int64_t axis = 0; axis < x->rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x->shape;
    Shape spread = shape;
    spread.insert(spread.begin() + axis, repeats[axis]);
    x = p.Expand(WithUnitAxes(p, x, {axis}), spread);
    shape[axis] *= repeats[axis];
    x = p.Reshape(x, shape);
  }
  return x;
}

// Where a border's entry comes from, for a place before or after `length`.
int64_t BorderSource(const std::string& mode, int64_t place, int64_t length) {
  if (mode == "edge" || length == 1) {
    return std::clamp<int64_t>(place, 0, length - 1);
  }
  if (mode == "wrap") return (place % length + length) % length;
  const int64_t period = 2 * (length - 1);
  const int64_t phase = std::abs(place) % period;
  return std::min(phase, period - phase);
}

Ref Pad(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  const Ints pads = node.ListOrInput("pads", 1).value_or(Ints());
  const Ints axes =
      Axes(node.ListOrInput("axes", 3).value_or(Iota(x->rank())), x->rank());
  if (pads.size() != 2 * axes.size()) Refuse("it needs two pads for each axis");
  Ints before(x->rank());
  Ints after(x->rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = pads[i];
    after[axes[i]] = pads[i + axes.size()];
  }
  Ref value = node.OptionalInput(2);
  if (value == nullptr || value->size() == 0) {
    value = p.Scalar(node.Float("value", 0));
  }
  const std::string mode = node.Text("mode", "constant");
  const Ref padded = p.Pad(x, before, after, value);
  if (mode == "constant") return padded;
  // Negative pads crop first, and the border comes from what is left.
  const auto crops = [](Ints counts) {
    for (int64_t& count : counts) count = std::min<int64_t>(count, 0);
    return counts;
  };
  x = p.Pad(x, crops(before), crops(after), value);
  if ((mode != "edge" && mode != "reflect" && mode != "wrap") ||
      x->size() == 0) {
    Refuse("mode %s is not supported with these pads", Quote(mode));
  }
  for (const int64_t axis : axes) {
    if (padded->shape[axis] == x->shape[axis]) continue;
    const Ref sources = p.Integers({padded->shape[axis]}, [&](int64_t i) {
      return BorderSource(mode, i - std::max<int64_t>(before[axis], 0),
                          x->shape[axis]);
    });
    x = p.Gather(x, sources, axis);
  }
  return x;
}

Ref MoveBlocks(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t block = node.Int("blocksize");
  if (x->rank() != 4 || block < 1 || block > x->size()) {
    Refuse("shape %s has no blocks of %d", ShapeText(x->shape), block);
  }
  const int64_t n = x->shape[0];
  const int64_t h = x->shape[2];
  const int64_t w = x->shape[3];
  const bool depth_first = node.Text("mode", "DCR") == "DCR";
  if (node.op() == "SpaceToDepth") {
    const int64_t c = x->shape[1];
    const Ref blocks = p.Reshape(x, {n, c, h / block, block, w / block, block});
    const Ints order =
        depth_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4};
    return p.Reshape(p.Transpose(blocks, order),
                     {n, c * block * block, h / block, w / block});
  }
  const int64_t c = x->shape[1] / block / block;
  const Ref moved = depth_first
                        ? p.Transpose(p.Reshape(x, {n, block, block, c, h, w}),
                                      {0, 3, 4, 1, 5, 2})
                        : p.Transpose(p.Reshape(x, {n, c, block, block, h, w}),
                                      {0, 1, 4, 2, 5, 3});
  return p.Reshape(moved, {n, c, h * block, w * block});
}

}  // namespace

Refs Cut(Program& p, Ref x, int64_t axis, const Ints& sizes) {
  Refs parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(p.Slice(x, axis, start, size));
    start += size;
  }
  if (start != x->shape[axis] || parts.empty()) {
    Refuse("its parts have %d entries, and the axis has %d", start,
           x->shape[axis]);
  }
  return parts;
}

Ints EvenSizes(int64_t length, int64_t size) {
  if (size < 1 || length / size > kMaxNodes) {
    Refuse("%d entries cannot be cut into parts of %d", length, size);
  }
  Ints sizes(length / size, size);
  if (length % size != 0) sizes.push_back(length % size);
  return sizes;
}

void AddShapeOperators(Operators& operators) {
  operators.insert({
      {"Concat", Concat},
      {"Constant", Constant},
      {"ConstantOfShape", ConstantOfShape},
      {"DepthToSpace", MoveBlocks},
      {"Expand",
       [](Program& p, NodeReader& c) {
         return p.Expand(c.Input(0), c.KnownInts(1));
       }},
      {"Flatten", Flatten},
      {"Pad", Pad},
      {"Range", Range},
      {"Reshape", Reshape},
      {"Shape", ShapeOf},
      {"Size",
       [](Program& p, NodeReader& c) {
         return p.Reshape(p.List({c.Input(0)->size()}), {});
       }},
      {"Slice", Slice},
      {"SpaceToDepth", MoveBlocks},
      {"Split", Split},
      {"Squeeze", Squeeze},
      {"Tile", Tile},
      {"Transpose", Transpose},
      {"Unsqueeze", Unsqueeze},
  });
}

}  // namespace reflexd::onnx_import
