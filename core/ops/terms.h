#pragma once

// The vocabulary that layers and gradients are written in. Each call appends
// ops to its terms' program. Axes count from 0.

#include <optional>
#include <vector>

#include "core/ops/emitter.h"

namespace reflexd::ops {

// NumPy's rule. Empty if the shapes do not fit together.
std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b);

Term Apply(Nonlinearity f, const std::vector<Term>& arguments);
Term Apply(Function function, const std::vector<Term>& arguments);
Term Select(const Term& condition, const Term& a, const Term& b);
Term Clamp(const Term& x, float lower, float upper);
Term Less(const Term& a, const Term& b);
// A constant in x's program.
Term Scalar(const Term& x, double value);

Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator/(const Term& a, const Term& b);
Term operator+(const Term& a, double b);
Term operator*(const Term& a, double b);
Term operator-(double a, const Term& b);
Term operator-(const Term& a);

// x weights^T + bias on the last axis. `parameters` is the weights and, if
// there is one, the bias.
Term Linear(const Term& x, const std::vector<Term>& parameters);
// Of the last two axes; the others broadcast.
Term Multiply(const Term& a, const Term& b, bool transpose_a = false,
              bool transpose_b = false);
// The axis stays, with length 1.
Term ReduceAxis(Reduce::Method method, const Term& x, int axis);
// Sums over the axes that broadcasting would add to `shape`.
Term SumTo(const Term& x, const Shape& shape);
Term SoftmaxOf(const Term& x, bool empty_is_zero = false);

Term Reshape(const Term& x, Shape shape);
Term Expand(const Term& x, const Shape& shape);
// x, with a copy for each row if it is shared.
Term Batched(const Term& x);
Term Transpose(const Term& x, const std::vector<int>& axes);
Term Slice(const Term& x, int axis, int64_t start, int64_t count,
           int64_t step = 1);
Term Concat(const std::vector<Term>& parts, int axis);
Term Pad(const Term& x, const Shape& before, const Shape& after, float value);
// The entries of `table` along `axis`. A bad id fails its row. Of `lookup`,
// only `wrap` and `padding_id` are read.
Term Take(const Term& table, int axis, const Term& ids, Lookup lookup);

}  // namespace reflexd::ops
