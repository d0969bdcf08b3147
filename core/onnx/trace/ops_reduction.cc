// Reductions, softmax and the normalizations. The last are spelled out here as
// an exporter would, and fusion makes layers of both.

#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ints AxesFrom(int64_t first, int64_t rank) {
  Ints axes;
  for (int64_t axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

Ref DropUnlessKept(Program& p, NodeReader& node, Ref reduced,
                   const Ints& axes) {
  if (node.Int("keepdims", 1) != 0) return reduced;
  Shape shape;
  for (int64_t axis = 0; axis < reduced->rank(); ++axis) {
    if (!Contains(axes, axis)) shape.push_back(reduced->shape[axis]);
  }
  return p.Reshape(reduced, shape);
}

// Halves the axis until one entry is left.
Ref ProductAlong(Program& p, Ref x, int64_t axis) {
  if (x->shape[axis] == 0) {
    Shape shape = x->shape;
    shape[axis] = 1;
    return p.Expand(p.Scalar(1, x->type), shape);
  }
  while (x->shape[axis] > 1) {
    const int64_t half = x->shape[axis] / 2;
    const Ref low = p.Slice(x, axis, 0, half);
    const Ref pairs = p.Mul(low, p.Slice(x, axis, half, half));
    x = p.Concat({pairs, p.Slice(x, axis, 2 * half, x->shape[axis] % 2)}, axis);
  }
  return x;
}

// `kind` is the operator's name after "Reduce".
Ref Reduced(Program& p, const std::string& kind, Ref x, const Ints& axes) {
  const auto sum = [&](Ref terms) { return p.Reduce("sum", terms, axes); };
  if (kind == "L1") return sum(p.Unary("abs", x));
  if (kind == "L2") return p.Unary("sqrt", sum(p.Mul(x, x)));
  if (kind == "SumSquare") return sum(p.Mul(x, x));
  if (kind == "LogSum") return p.Unary("log", sum(x));
  if (kind == "LogSumExp" && x->type != Type::kFloat) {
    return p.CastExactly(Reduced(p, kind, p.CastExactly(x, Type::kFloat), axes),
                         x->type);
  }
  if (kind == "LogSumExp") {
    // An infinite shift would make NaN of an infinite entry.
    constexpr double kMost = std::numeric_limits<float>::max();
    const Ref most =
        p.Binary("minimum",
                 p.Binary("maximum", p.Reduce("max", x, axes), -kMost), kMost);
    return p.Add(most, p.Unary("log", sum(p.Unary("exp", p.Sub(x, most)))));
  }
  if (kind != "Prod") return p.Reduce(absl::AsciiStrToLower(kind), x, axes);
  for (const int64_t axis : axes) x = ProductAlong(p, x, axis);
  return x;
}

Ref Reduce(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  Ints axes = Axes(node.ListOrInput("axes", 1).value_or(Ints()), x->rank());
  if (node.Int("noop_with_empty_axes", 0) == 0 && axes.empty()) {
    axes = Iota(x->rank());
  }
  const std::string kind = node.op().substr(std::string("Reduce").size());
  return DropUnlessKept(p, node, Reduced(p, kind, x, axes), axes);
}

Ref ArgReduce(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", 0), x->rank());
  const std::string method = absl::AsciiStrToLower(node.op());
  if (node.Int("select_last_index", 0) == 0) {
    return DropUnlessKept(p, node, p.Reduce(method, x, {axis}), {axis});
  }
  const int64_t last = x->shape[axis] - 1;
  const Ref from_end =
      p.Reduce(method, p.Slice(x, axis, last, last + 1, -1), {axis});
  return DropUnlessKept(p, node, p.Sub(p.List({last}), from_end), {axis});
}

Ref Softmax(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  const Shape shape = x->shape;
  const bool flattens = node.opset() < 13;
  const int64_t axis = Axis(node.Int("axis", flattens ? 1 : -1), x->rank());
  if (flattens) {
    Shape flat(shape.begin(), shape.begin() + axis);
    flat.push_back(Product(shape, axis, x->rank()));
    x = p.Reshape(x, flat);
  }
  if (node.op() != "Hardmax") {
    const char* function = node.op() == "Softmax" ? "softmax" : "log_softmax";
    return p.Reshape(p.Softmax(function, x, axis), shape);
  }
  Shape along(x->rank(), 1);
  along[axis] = x->shape[axis];
  const Ref places = p.Integers(along, [](int64_t i) { return i; });
  const Ref hot = p.Binary("equal", places, p.Reduce("argmax", x, {axis}));
  return p.Reshape(p.Cast(hot, x->type), shape);
}

// Adds shifted copies at doubling distances.
Ref CumSum(Program& p, NodeReader& node) {
  Ref x = node.Input(0);
  const int64_t axis = Axis(node.KnownInt(1), x->rank());
  const int64_t direction = node.Int("reverse", 0) != 0 ? -1 : 1;
  const auto shifted = [&](int64_t distance) {
    Ints before(x->rank());
    Ints after(x->rank());
    before[axis] = direction * distance;
    after[axis] = -before[axis];
    return p.Pad(x, before, after, p.Scalar(0));
  };
  if (node.Int("exclusive", 0) != 0) x = shifted(1);
  for (int64_t distance = 1; distance < x->shape[axis]; distance *= 2) {
    x = p.Add(x, shifted(distance));
  }
  return x;
}

Ref LpNormalization(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t order = node.Int("p", 2);
  if (order != 1 && order != 2) Refuse("p must be 1 or 2");
  const Ref norm = Reduced(p, order == 1 ? "L1" : "L2", x,
                           {Axis(node.Int("axis", -1), x->rank())});
  return p.Select(p.Binary("equal", norm, 0.0), p.Scalar(0), p.Div(x, norm));
}

Ref RootMeanSquare(Program& p, NodeReader& node, Ref x, const Ints& axes) {
  node.Ignore({"stash_type"});
  const Ref mean = p.Reduce("mean", p.Mul(x, x), axes);
  return p.Unary("sqrt", p.Add(mean, node.Float("epsilon", 1e-5F)));
}

Ref Normalized(Program& p, NodeReader& node, Ref x, const Ints& axes) {
  const Ref centered = p.Sub(x, p.Reduce("mean", x, axes));
  return p.Div(centered, RootMeanSquare(p, node, centered, axes));
}

Ints NormalizedAxes(NodeReader& node) {
  const int64_t rank = node.Input(0)->rank();
  return AxesFrom(Axis(node.Int("axis", -1), rank), rank);
}

Ref LayerNormalization(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ints axes = NormalizedAxes(node);
  if (node.output_count() > 1) {
    const Ref mean = p.Reduce("mean", x, axes);
    const Ref spread = RootMeanSquare(p, node, p.Sub(x, mean), axes);
    node.further_outputs = {mean, p.Div(p.Scalar(1), spread)};
  }
  const Ref scaled = p.Mul(Normalized(p, node, x, axes), node.Input(1));
  const Ref bias = node.OptionalInput(2);
  return bias != nullptr ? p.Add(scaled, bias) : scaled;
}

Ref RmsNormalization(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref spread = RootMeanSquare(p, node, x, NormalizedAxes(node));
  node.further_outputs = {p.Div(p.Scalar(1), spread)};
  return p.Mul(p.Div(x, spread), node.Input(1));
}

// One number for each entry of axis 1, shaped to broadcast against `x`.
Ref PerChannel(Program& p, Ref values, Ref x) {
  Shape shape(x->rank(), 1);
  const int64_t axis = Axis(1, x->rank());
  shape[axis] = x->shape[axis];
  return p.Reshape(values, shape);
}

Ref ScaleChannels(Program& p, NodeReader& node, Ref x) {
  const Ref scaled = p.Mul(x, PerChannel(p, node.Input(1), x));
  return p.Add(scaled, PerChannel(p, node.Input(2), x));
}

Ref InstanceNormalization(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return ScaleChannels(p, node, Normalized(p, node, x, AxesFrom(2, x->rank())));
}

Ref GroupNormalization(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t groups = node.Int("num_groups");
  if (groups < 1 || x->shape[Axis(1, x->rank())] % groups != 0) {
    Refuse("its channels do not make %d groups", groups);
  }
  const Ref grouped = p.Reshape(
      x, {x->shape[0], groups, Product(x->shape, 1, x->rank()) / groups});
  const Ref normalized = Normalized(p, node, grouped, {2});
  // Before opset 21, the scale was one for each group.
  return node.Input(1)->size() == groups
             ? p.Reshape(ScaleChannels(p, node, normalized), x->shape)
             : ScaleChannels(p, node, p.Reshape(normalized, x->shape));
}

Ref BatchNormalization(Program& p, NodeReader& node) {
  node.Ignore({"momentum"});
  if (node.Int("training_mode", 0) != 0 || node.output_count() > 1) {
    Refuse(
        "it is in training mode, which mixes the rows of a batch; call eval() "
        "before exporting");
  }
  if (node.Int("spatial", 1) != 1) Refuse("only spatial=1 is supported");
  const Ref x = p.Cast(node.Input(0), Type::kFloat);
  const int64_t channels = x->shape[Axis(1, x->rank())];
  const float epsilon = node.Float("epsilon", 1e-5F);
  Refs inputs = {x};
  bool is_layer = epsilon > 0 && !x->constant();
  for (size_t i = 1; i <= 4; ++i) {
    inputs.push_back(p.Reshape(p.Cast(node.Input(i), x->type), {channels}));
    is_layer &= inputs.back()->constant();
  }
  if (is_layer) {
    return p.Make(
        {Op::kBatchNorm, x->type, x->shape, inputs, "", {}, {}, epsilon});
  }
  const Ref centered = p.Sub(x, PerChannel(p, inputs[3], x));
  const Ref spread = p.Unary("sqrt", p.Add(inputs[4], epsilon));
  return ScaleChannels(p, node, p.Div(centered, PerChannel(p, spread, x)));
}

Ref GlobalPool(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Reduce(node.op() == "GlobalMaxPool" ? "max" : "mean", x,
                  AxesFrom(2, x->rank()));
}

}  // namespace

void AddReductionOperators(Operators& operators) {
  for (const char* kind : {"L1", "L2", "LogSum", "LogSumExp", "Max", "Mean",
                           "Min", "Prod", "Sum", "SumSquare"}) {
    operators[std::string("Reduce") + kind] = Reduce;
  }
  operators.insert({{"ArgMax", ArgReduce},
                    {"ArgMin", ArgReduce},
                    {"BatchNormalization", BatchNormalization},
                    {"CumSum", CumSum},
                    {"GlobalAveragePool", GlobalPool},
                    {"GlobalMaxPool", GlobalPool},
                    {"GroupNormalization", GroupNormalization},
                    {"Hardmax", Softmax},
                    {"InstanceNormalization", InstanceNormalization},
                    {"LayerNormalization", LayerNormalization},
                    {"LogSoftmax", Softmax},
                    {"LpNormalization", LpNormalization},
                    {"RMSNormalization", RmsNormalization},
                    {"SimplifiedLayerNormalization", RmsNormalization},
                    {"Softmax", Softmax}});
}

}  // namespace reflexd::onnx_import
