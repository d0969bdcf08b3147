// The primitives in ONNX's operators, spelled as PyTorch's exporter spells
// them, since that is what runtimes and our own import look for.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "core/exports/onnx_builder.h"
#include "core/exports/writers.h"
#include "core/layers/standardize.h"

namespace reflexd::exports {
namespace {

using Names = std::vector<std::string>;

// Null unless one operator does it.
const char* OperatorOf(Function function) {
  using enum Function;
  constexpr std::pair<Function, const char*> kOperators[] = {
      {kSigmoid, "Sigmoid"},   {kTanh, "Tanh"},  {kRelu, "Relu"},
      {kSoftplus, "Softplus"}, {kExp, "Exp"},    {kLog, "Log"},
      {kSqrt, "Sqrt"},         {kAbs, "Abs"},    {kErf, "Erf"},
      {kSin, "Sin"},           {kCos, "Cos"},    {kAsin, "Asin"},
      {kAcos, "Acos"},         {kAtan, "Atan"},  {kFloor, "Floor"},
      {kRound, "Round"},       {kAdd, "Add"},    {kSubtract, "Sub"},
      {kMultiply, "Mul"},      {kDivide, "Div"}, {kPower, "Pow"},
      {kMinimum, "Min"},       {kMaximum, "Max"}};
  for (const auto& [known, name] : kOperators) {
    if (known == function) return name;
  }
  return nullptr;
}

class OpWriter {
 public:
  OpWriter(const ops::Op& op, OnnxBuilder& builder) : op_(op), b_(builder) {}

  template <typename P>
  absl::StatusOr<Rows> operator()(const P& /*op*/) {
    return absl::FailedPreconditionError("it is only for training");
  }

  absl::StatusOr<Rows> operator()(const ops::Map& op) {
    const auto [shape, operands] = ShapesOf(op);
    if (op.f.function == Function::kIdentity) {
      Rows x = b_.Get(op_.inputs[0], operands[0]);
      if (x.shape == shape) return x;
      return Rows{b_.Add("Expand", {x.name, b_.Integers(After(1, shape))}),
                  shape, x.batched};
    }
    const bool clips =
        op.f.function == Function::kClamp && IsUniform(1) && IsUniform(2);
    Names x;
    bool has_rows = false;
    for (size_t i = 0; i < op_.inputs.size(); ++i) {
      const ops::BufferId id = op_.inputs[i];
      has_rows |= !b_.buffer(id).shared();
      if (clips && i > 0) {
        x.push_back(b_.Scalar(b_.Values(id)[0]));
      } else if (!b_.buffer(id).shared() ||
                 (!has_rows && (clips || i + 1 == op_.inputs.size()))) {
        x.push_back(b_.Get(id, operands[i]).name);
      } else {
        const auto first = std::ranges::find_if(
            operands[i], [](int64_t length) { return length != 1; });
        const Shape own(first, operands[i].end());
        const std::string spelled = i == 2 ? PrecisionWithEpsilon(own) : "";
        x.push_back(spelled.empty() ? b_.Shared(id, own) : spelled);
      }
    }
    const std::string y = clips ? b_.Add("Clip", x) : Apply(op.f, x);
    if (y.empty()) return absl::FailedPreconditionError("it is a gradient");
    // Bounds for each feature may be what gave the result its shape.
    if (clips && operands[0] != shape) {
      return Result(b_.Add("Expand", {y, b_.Integers(After(1, shape))}), shape);
    }
    return Result(y, shape);
  }

  absl::StatusOr<Rows> operator()(const ops::Rearrange& op) {
    if (op.fill) return Pad(op.pieces[0], *op.fill);
    if (op.pieces.size() > 1) return Concat(op.pieces[1].to.offset);
    std::optional<Rows> moved = Transpose(op.pieces[0]);
    if (!moved) moved = Slice(op.pieces[0]);
    if (moved) return *moved;
    return absl::FailedPreconditionError("no operator moves values like it");
  }

  absl::StatusOr<Rows> operator()(const ops::Reduce& op) {
    using enum ops::Reduce::Method;
    const std::string x = X(0, {op.outer, op.length, op.inner});
    const Shape shape = {op.outer, 1, op.inner};
    if (op.method == kSum) {
      return Result(b_.Add("ReduceSum", {x, b_.Integers({2})}), shape);
    }
    if (op.method >= kArgMax) {
      return Result(AsFloat(b_.Add(op.method == kArgMax ? "ArgMax" : "ArgMin",
                                   {x}, {{"axis", int64_t{2}}})),
                    shape);
    }
    return Result(b_.Add(op.method == kMean  ? "ReduceMean"
                         : op.method == kMax ? "ReduceMax"
                                             : "ReduceMin",
                         {x}, {{"axes", Shape{2}}}),
                  shape);
  }

  absl::StatusOr<Rows> operator()(const ops::Dense& op) {
    if (op.lines == 1) {
      return Result(Gemm(X(0, {op.depth}), 1, 2, op.width), {op.width});
    }
    const std::string lines =
        b_.Reshape(b_.Get(op_.inputs[0]).name, {-1, op.depth});
    return Result(
        b_.Reshape(Gemm(lines, 1, 2, op.width), {-1, op.lines, op.width}),
        {op.lines, op.width});
  }

  absl::StatusOr<Rows> operator()(const ops::MatMul& op) {
    const auto side = [&](size_t i, int64_t rows, int64_t columns, bool flip) {
      if (!flip) return X(i, {op.count, rows, columns});
      return b_.Add("Transpose", {X(i, {op.count, columns, rows})},
                    {{"perm", Shape{0, 1, 3, 2}}});
    };
    return Result(b_.Add("MatMul", {side(0, op.m, op.k, op.transpose_a),
                                    side(1, op.k, op.n, op.transpose_b)}),
                  {op.count, op.m, op.n});
  }

  absl::StatusOr<Rows> operator()(const ops::Softmax& op) {
    const Shape shape = Lines(op.lines, op.width);
    const std::string x = X(0, shape);
    const std::string y = b_.Add("Softmax", {x}, {{"axis", int64_t{-1}}});
    if (!op.empty_is_zero) return Result(y, shape);
    const std::string empty =
        b_.Add("Equal", {b_.Add("ReduceMax", {x}, {{"axes", Shape{-1}}}),
                         b_.Scalar(-std::numeric_limits<double>::infinity())});
    return Result(b_.Add("Where", {empty, b_.Scalar(0), y}), shape);
  }

  absl::StatusOr<Rows> operator()(const ops::LayerNorm& op) {
    const Shape shape = Lines(op.lines, op.width);
    return Result(b_.Add("LayerNormalization",
                         {X(0, shape), b_.Shared(op_.inputs[1], {op.width}),
                          b_.Shared(op_.inputs[2], {op.width})},
                         {{"epsilon", op.epsilon}}),
                  shape);
  }

  absl::StatusOr<Rows> operator()(const ops::Convolution& op) {
    return OnnxConvolution(op, op_, b_);
  }

  absl::StatusOr<Rows> operator()(const ops::Pool& op) {
    return OnnxPool(op, op_, b_);
  }

  absl::StatusOr<Rows> operator()(const ops::Lookup& op) {
    const Shape table = {op.outer, op.length, op.inner};
    const Shape shape = {op.outer, op.count, op.inner};
    const auto ids = [&](const Shape& as) {
      return b_.Cast(b_.Reshape(b_.Get(op_.inputs[1]).name, as),
                     onnx::TensorProto::INT64);
    };
    if (!IsBatched(op_.inputs[1])) {
      return Result(b_.Add("Gather", {X(0, table), ids({op.count})},
                           {{"axis", int64_t{2}}}),
                    shape);
    }
    if (IsBatched(op_.inputs[0])) {
      const std::string places = b_.Add(
          "Expand", {ids({-1, 1, op.count, 1}), b_.Integers(After(1, shape))});
      return Result(b_.Add("GatherElements", {X(0, table), places},
                           {{"axis", int64_t{2}}}),
                    shape);
    }
    const auto entries = [&](const Shape& as) {
      return b_.buffer(op_.inputs[0]).shared()
                 ? b_.Shared(op_.inputs[0], as)
                 : b_.Reshape(b_.Get(op_.inputs[0]).name, as);
    };
    if (op.outer == 1) {
      return Result(b_.Add("Gather", {entries({op.length, op.inner}),
                                      ids({-1, op.count})}),
                    {op.count, op.inner});
    }
    const std::string rows_second =
        b_.Add("Gather", {entries(table), ids({-1, op.count})},
               {{"axis", int64_t{1}}});
    return Result(
        b_.Add("Transpose", {rows_second}, {{"perm", Shape{1, 0, 2, 3}}}),
        shape);
  }

  absl::StatusOr<Rows> operator()(const ops::Cell& op) {
    const int64_t n = op.gates.hidden;
    const int64_t width = op.gates.count() * n;
    const size_t weights = op_.inputs.size() - 4;
    const std::string h = X(1, {n});
    const std::string a = Gemm(X(0, {op.depth}), weights, weights + 2, width);
    const std::string u = Gemm(h, weights + 1, weights + 3, width);
    const auto part = [&](const std::string& x, int64_t gate) {
      return b_.Slice(x, 1, gate * n, n);
    };
    const auto sum = [&](int64_t gate) {
      return b_.Add("Add", {part(a, gate), part(u, gate)});
    };
    const bool fast = op.gates.kind == ops::Gates::Kind::kFastGru;
    const auto squash = [&](const std::string& x) {
      return fast ? FastTanh(x) : b_.Add("Tanh", {x});
    };
    const auto gate = [&](int64_t i) {
      if (!fast) return b_.Add("Sigmoid", {sum(i)});
      return Plus(Times(FastTanh(Times(sum(i), 0.5)), 0.5), 0.5);
    };
    if (op.gates.kind == ops::Gates::Kind::kLstm) {
      const std::string c =
          b_.Add("Add", {b_.Add("Mul", {gate(1), X(2, {n})}),
                         b_.Add("Mul", {gate(0), squash(sum(2))})});
      b_.Set(op_.outputs[1], Result(c, {n}));
      return Result(b_.Add("Mul", {gate(3), squash(c)}), {n});
    }
    const std::string fresh = squash(
        b_.Add("Add", {part(a, 2), b_.Add("Mul", {part(u, 2), gate(0)})}));
    const std::string kept =
        b_.Add("Mul", {b_.Add("Sub", {h, fresh}), gate(1)});
    return Result(b_.Add("Add", {kept, fresh}), {n});
  }

 private:
  int64_t Size(ops::BufferId id) const { return b_.buffer(id).size; }
  bool IsBatched(ops::BufferId id) const {
    return !b_.buffer(id).shared() && b_.Get(id).batched;
  }
  bool IsUniform(size_t input) const {
    if (!b_.buffer(op_.inputs[input]).shared()) return false;
    const absl::Span<const float> values = b_.Values(op_.inputs[input]);
    return std::ranges::count(values, values[0]) == std::ssize(values);
  }
  std::string X(size_t input, const Shape& shape) {
    return b_.Get(op_.inputs[input], shape).name;
  }
  Rows Result(std::string name, Shape shape) const {
    return {
        std::move(name), std::move(shape),
        std::ranges::any_of(op_.inputs, [&](int id) { return IsBatched(id); })};
  }

  // The first input's own shape, if that has such lines.
  Shape Lines(int64_t lines, int64_t width) const {
    const Shape& own = b_.Get(op_.inputs[0]).shape;
    return !own.empty() && own.back() == width ? own : Shape{lines, width};
  }

  // The shapes of a result and of its operands. To save reshapes, they are in
  // the terms of a whole operand if the others only repeat along its first
  // axes.
  std::pair<Shape, std::vector<Shape>> ShapesOf(const ops::Map& op) const {
    std::vector<Shape> operands;
    const Shape* whole = nullptr;
    for (size_t i = 0; i < op.strides.size(); ++i) {
      Shape& shape = operands.emplace_back(op.extents);
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (op.strides[i][axis] == 0) shape[axis] = 1;
      }
      if (shape == op.extents && !b_.buffer(op_.inputs[i]).shared()) {
        whole = &b_.Get(op_.inputs[i]).shape;
      }
    }
    std::vector<Shape> tails;
    for (size_t i = 0; whole != nullptr && i < operands.size(); ++i) {
      const int64_t size = Size(op_.inputs[i]);
      if (operands[i] != op.extents && operands[i].back() != size) break;
      Shape tail = *whole;
      for (int64_t& length : tail) {
        if (ElementCount(tail) > size) length = 1;
      }
      if (ElementCount(tail) == size) tails.push_back(std::move(tail));
    }
    if (tails.size() == operands.size()) return {*whole, tails};
    return {op.extents, operands};
  }

  std::string AsFloat(const std::string& x) {
    return b_.Cast(x, onnx::TensorProto::FLOAT);
  }
  std::string Plus(const std::string& x, double term) {
    return b_.Add("Add", {x, b_.Scalar(term)});
  }
  std::string Times(const std::string& x, double factor) {
    return b_.Add("Mul", {x, b_.Scalar(factor)});
  }

  std::string FastTanh(const std::string& x) {
    const std::string t = b_.Add("Clip", {x, b_.Scalar(-3), b_.Scalar(3)});
    const std::string square = b_.Add("Mul", {t, t});
    return b_.Add("Div", {b_.Add("Mul", {t, Plus(square, 27)}),
                          Plus(Times(square, 9), 27)});
  }

  std::string Gelu(Function function, const std::string& x) {
    std::string curve;
    if (function == Function::kGelu) {
      curve =
          b_.Add("Erf", {b_.Add("Div", {x, b_.Scalar(std::numbers::sqrt2)})});
    } else {
      const std::string cube = b_.Add("Mul", {b_.Add("Mul", {x, x}), x});
      curve = b_.Add(
          "Tanh", {Times(b_.Add("Add", {x, Times(cube, kGeluCubic)}),
                         function == Function::kGeluTanh ? kGeluTanhScale
                                                         : kGeluRltoolsScale)});
    }
    return Times(b_.Add("Mul", {x, Plus(curve, 1)}), 0.5);
  }

  // Empty for the gradients, which no served model holds.
  std::string Apply(Nonlinearity f, const Names& x) {
    using enum Function;
    if (const char* type = OperatorOf(f.function)) return b_.Add(type, x);
    switch (f.function) {
      case kLeakyRelu:
        return b_.Add("LeakyRelu", x, {{"alpha", f.alpha}});
      case kElu:
        return b_.Add("Elu", x, {{"alpha", f.alpha}});
      case kGelu:
      case kGeluTanh:
      case kGeluRltools:
        return Gelu(f.function, x[0]);
      case kFastTanh:
        return FastTanh(x[0]);
      case kSilu:
        return b_.Add("Mul", {x[0], b_.Add("Sigmoid", x)});
      case kMish:
        return b_.Add("Mul", {x[0], b_.Add("Tanh", {b_.Add("Softplus", x)})});
      case kTrunc:
        return b_.Add("Where", {b_.Add("Less", {x[0], b_.Scalar(0)}),
                                b_.Add("Ceil", x), b_.Add("Floor", x)});
      case kFmod:
        return b_.Add("Mod", x, {{"fmod", int64_t{1}}});
      case kLess:
        return AsFloat(b_.Add("Less", x));
      case kLessEqual:
        return AsFloat(b_.Add("LessOrEqual", x));
      case kEqual:
        return AsFloat(b_.Add("Equal", x));
      case kSelect:
        return b_.Add("Where",
                      {b_.Cast(x[0], onnx::TensorProto::BOOL), x[1], x[2]});
      case kClamp:
        return b_.Add("Min", {b_.Add("Max", {x[0], x[1]}), x[2]});
      case kStandardize:
        return b_.Add("Mul", {b_.Add("Sub", {x[0], x[1]}), x[2]});
      case kMultiplyAdd:
        return b_.Add("Add", {b_.Add("Mul", {x[0], x[1]}), x[2]});
      default:
        return "";
    }
  }

  // A Standardize layer's precision as its trainer computes it, from which an
  // import learns the epsilon. Empty where there is none to tell.
  std::string PrecisionWithEpsilon(const Shape& shape) {
    if (op_.node == nullptr || op_.node->layer->type() != Standardize::kType)
      return "";
    const Epsilon& epsilon =
        static_cast<const Standardize&>(*op_.node->layer).epsilon();
    if (epsilon.folded || epsilon == Epsilon()) return "";
    std::vector<float> values;
    std::vector<float> floors;
    for (const double precision : b_.Values(op_.inputs[2])) {
      const size_t i = values.size();
      const double stddev = epsilon.StddevOf(1 / precision);
      // A description may state a precision that its epsilon cannot give.
      if (std::abs(epsilon.Divisor(i, stddev) * precision - 1) > 1e-6 ||
          stddev > 1e18) {
        return "";
      }
      values.push_back(static_cast<float>(
          epsilon.of_variance > 0 ? stddev * stddev : stddev));
      floors.push_back(static_cast<float>(epsilon.Floor(i)));
    }
    std::string y = b_.Floats(values, shape);
    if (epsilon.of_variance > 0) {
      y = b_.Add("Sqrt", {b_.Add("Add", {y, b_.Scalar(epsilon.of_variance)})});
    }
    if (epsilon.of_stddev > 0)
      y = b_.Add("Add", {y, b_.Scalar(epsilon.of_stddev)});
    if (!epsilon.floors.empty())
      y = b_.Add("Max", {y, b_.Floats(floors, shape)});
    return b_.Add("Div", {b_.Scalar(1), y});
  }

  // `weights` and `bias` number the op's inputs. It may lack the second.
  std::string Gemm(const std::string& x, size_t weights, size_t bias,
                   int64_t width) {
    const ops::BufferId id = op_.inputs[weights];
    Names inputs = {x, b_.Shared(id, {width, Size(id) / width})};
    if (bias < op_.inputs.size()) {
      inputs.push_back(b_.Shared(op_.inputs[bias], {width}));
    }
    return b_.Add("Gemm", inputs, {{"transB", int64_t{1}}});
  }

  // The strides of the piece in y give the shape of y.
  Rows Pad(ops::Rearrange::Piece piece, float fill) {
    if (piece.to.strides.back() != 1) {
      piece.extents.push_back(1);
      piece.to.strides.push_back(1);
    }
    Shape shape;
    Shape before = {0};
    Shape after = {0};
    int64_t block = Size(op_.outputs[0]);
    for (const int64_t stride : piece.to.strides) {
      before.push_back(piece.to.offset % block / stride);
      after.push_back(block / stride - before.back() -
                      piece.extents[shape.size()]);
      shape.push_back(std::exchange(block, stride) / stride);
    }
    before.insert(before.end(), after.begin(), after.end());
    return Result(b_.Add("Pad", {X(0, piece.extents), b_.Integers(before),
                                 b_.Scalar(fill)}),
                  shape);
  }

  // `first` is how much of each line of y the first input fills.
  Rows Concat(int64_t first) {
    const int64_t lines = Size(op_.inputs[0]) / first;
    const auto shape_of = [&](ops::BufferId id) {
      return lines == 1 ? Shape{Size(id)} : Shape{lines, Size(id) / lines};
    };
    Rows y = Result("", shape_of(op_.outputs[0]));
    Names parts;
    for (const ops::BufferId id : op_.inputs) {
      const Rows part = b_.Get(id, shape_of(id));
      parts.push_back(y.batched ? b_.EveryRow(part) : part.name);
    }
    y.name = b_.Add("Concat", parts, {{"axis", int64_t{-1}}});
    return y;
  }

  std::optional<Rows> Transpose(const ops::Rearrange::Piece& piece) {
    const Shape& strides = piece.from.strides;
    Shape shape(strides.size());
    Shape order = {0};
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const int64_t place = std::ranges::count_if(
          strides, [&](int64_t other) { return other > strides[axis]; });
      shape[place] = piece.extents[axis];
      order.push_back(place + 1);
    }
    if (ElementCount(shape) != Size(op_.inputs[0])) return std::nullopt;
    const Shape dense = ops::DenseStrides(shape);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      if (dense[order[axis + 1] - 1] != strides[axis]) return std::nullopt;
    }
    return Result(b_.Add("Transpose", {X(0, shape)}, {{"perm", order}}),
                  piece.extents);
  }

  // A slice has one axis, and perhaps a whole one on either side of that.
  std::optional<Rows> Slice(ops::Rearrange::Piece piece) {
    Shape& extents = piece.extents;
    Shape& strides = piece.from.strides;
    const int64_t offset = piece.from.offset;
    int64_t block = Size(op_.inputs[0]);
    Shape shape;
    if (extents.size() > 1 && extents[0] * strides[0] == block) {
      shape.push_back(extents[0]);
      block = strides[0];
      extents.erase(extents.begin());
      strides.erase(strides.begin());
    }
    const int64_t inner = extents.size() == 2 ? extents[1] : 1;
    const int64_t last = offset + (extents[0] - 1) * strides[0];
    if (extents.size() > 2 || (inner > 1 && strides[1] != 1) ||
        std::gcd(std::gcd(block, offset), strides[0]) % inner != 0 ||
        std::min(offset, last) < 0 || std::max(offset, last) >= block) {
      return std::nullopt;
    }
    const size_t axis = shape.size();
    shape.push_back(block / inner);
    if (inner > 1) shape.push_back(inner);
    const std::string y =
        b_.Slice(X(0, shape), static_cast<int64_t>(axis) + 1, offset / inner,
                 extents[0], strides[0] / inner);
    shape[axis] = extents[0];
    return Result(y, shape);
  }

  const ops::Op& op_;
  OnnxBuilder& b_;
};

}  // namespace

absl::Status AddOnnxOp(const ops::Op& op, OnnxBuilder& builder) {
  builder.set_scope(op.node == nullptr ? "outputs" : op.node->name);
  absl::StatusOr<Rows> result = std::visit(OpWriter(op, builder), op.primitive);
  if (!result.ok()) {
    return CannotHold("ONNX", *op.node, result.status().message());
  }
  builder.Set(op.outputs[0], *std::move(result));
  return absl::OkStatus();
}

}  // namespace reflexd::exports
