// The terms that compute.

#include <algorithm>
#include <utility>

#include "core/ops/terms.h"

namespace reflexd::ops {
namespace {

Term MapOver(Nonlinearity f, const std::vector<Term>& arguments,
             const Shape& shape) {
  Map map{f, shape};
  for (const Term& argument : arguments) {
    Shape strides = DenseStrides(argument.shape);
    for (int axis = 0; axis < argument.rank(); ++axis) {
      if (argument.shape[axis] == 1) strides[axis] = 0;
    }
    strides.insert(strides.begin(), shape.size() - strides.size(), 0);
    map.strides.push_back(std::move(strides));
  }
  std::vector<Shape*> lists;
  for (Shape& strides : map.strides) lists.push_back(&strides);
  Coalesce(map.extents, lists);
  return arguments[0].emitter->Emit(std::move(map), arguments, shape);
}

Shape Leading(const Term& matrices) {
  return {matrices.shape.begin(), matrices.shape.end() - 2};
}

Shape Joined(Shape leading, int64_t rows, int64_t columns) {
  leading.insert(leading.end(), {rows, columns});
  return leading;
}

}  // namespace

std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return BroadcastShapes(b, a);
  Shape shape = a;
  auto size = shape.end() - std::ssize(b);
  for (const int64_t other : b) {
    if (*size != other && *size != 1 && other != 1) return std::nullopt;
    *size = std::max(*size, other);
    ++size;
  }
  return shape;
}

Term Apply(Nonlinearity f, const std::vector<Term>& arguments) {
  if (f.function == Function::kIdentity) return arguments[0];
  Shape shape;
  for (const Term& term : arguments) {
    shape = *BroadcastShapes(shape, term.shape);
  }
  return MapOver(f, arguments, shape);
}

Term Apply(Function function, const std::vector<Term>& arguments) {
  return Apply(Nonlinearity{function}, arguments);
}

Term Expand(const Term& x, const Shape& shape) {
  return ElementCount(shape) == x.size() ? Reshape(x, shape)
                                         : MapOver({}, {x}, shape);
}

Term Batched(const Term& x) {
  return x.storage().shared() ? MapOver({}, {x}, x.shape) : x;
}

Term Select(const Term& condition, const Term& a, const Term& b) {
  return Apply(Function::kSelect, {condition, a, b});
}

Term Clamp(const Term& x, float lower, float upper) {
  return Apply(Function::kClamp, {x, Scalar(x, lower), Scalar(x, upper)});
}

Term Less(const Term& a, const Term& b) {
  return Apply(Function::kLess, {a, b});
}

Term Scalar(const Term& x, double value) {
  return x.emitter->Scalar(static_cast<float>(value));
}

Term operator+(const Term& a, const Term& b) {
  return Apply(Function::kAdd, {a, b});
}
Term operator-(const Term& a, const Term& b) {
  return Apply(Function::kSubtract, {a, b});
}
Term operator*(const Term& a, const Term& b) {
  return Apply(Function::kMultiply, {a, b});
}
Term operator/(const Term& a, const Term& b) {
  return Apply(Function::kDivide, {a, b});
}
Term operator+(const Term& a, double b) { return a + Scalar(a, b); }
Term operator*(const Term& a, double b) {
  return b == 1 ? a : a * Scalar(a, b);
}
Term operator-(double a, const Term& b) { return Scalar(b, a) - b; }
Term operator-(const Term& a) { return a * -1; }

Term Linear(const Term& x, const std::vector<Term>& parameters) {
  Shape shape = x.shape;
  shape.back() = parameters[0].shape[0];
  std::vector<Term> inputs = {Batched(x)};
  inputs.insert(inputs.end(), parameters.begin(), parameters.end());
  return x.emitter->Emit(Dense{x.lines(), x.width(), shape.back()}, inputs,
                         shape);
}

Term Multiply(const Term& a, const Term& b, bool transpose_a,
              bool transpose_b) {
  const Shape leading = *BroadcastShapes(Leading(a), Leading(b));
  const int64_t a_rows = a.shape[a.rank() - 2];
  const int64_t b_rows = b.shape[b.rank() - 2];
  MatMul product{.count = ElementCount(leading),
                 .m = transpose_a ? a.width() : a_rows,
                 .k = transpose_a ? a_rows : a.width(),
                 .n = transpose_b ? b_rows : b.width(),
                 .transpose_a = transpose_a,
                 .transpose_b = transpose_b};
  const Shape shape = Joined(leading, product.m, product.n);
  if (ElementCount(Leading(b)) == 1 && !transpose_a) {
    product.m *= std::exchange(product.count, 1);
    return a.emitter->Emit(product, {a, b}, shape);
  }
  return a.emitter->Emit(product,
                         {Expand(a, Joined(leading, a_rows, a.width())),
                          Expand(b, Joined(leading, b_rows, b.width()))},
                         shape);
}

Term ReduceAxis(Reduce::Method method, const Term& x, int axis) {
  Shape shape = x.shape;
  const int64_t length = std::exchange(shape[axis], 1);
  if (length == 1 && method < Reduce::Method::kArgMax) return x;
  const int64_t inner = DenseStrides(x.shape)[axis];
  return x.emitter->Emit(
      Reduce{method, x.size() / length / inner, length, inner}, {Batched(x)},
      shape);
}

Term SumTo(const Term& x, const Shape& shape) {
  Term sum = x;
  const int added = x.rank() - static_cast<int>(shape.size());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis < added || shape[axis - added] == 1) {
      sum = ReduceAxis(Reduce::Method::kSum, sum, axis);
    }
  }
  return Reshape(sum, shape);
}

Term SoftmaxOf(const Term& x, bool empty_is_zero) {
  return x.emitter->Emit(Softmax{x.lines(), x.width(), empty_is_zero},
                         {Batched(x)}, x.shape);
}

}  // namespace reflexd::ops
