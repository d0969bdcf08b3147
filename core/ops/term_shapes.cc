// The terms that only move values.

#include <utility>

#include "core/ops/terms.h"

namespace reflexd::ops {
namespace {

Rearrange::Piece PieceOf(Shape extents, Strided from, Strided to) {
  Coalesce(extents, {&from.strides, &to.strides});
  return {std::move(extents), std::move(from), std::move(to)};
}

// The block `shape` of x, made dense.
Term Extract(const Term& x, const Shape& shape, Strided from) {
  Rearrange::Piece piece =
      PieceOf(shape, std::move(from), {0, DenseStrides(shape)});
  if (piece.extents == Shape{x.size()} && piece.from.strides[0] == 1) {
    return Reshape(x, shape);
  }
  return x.emitter->Emit(Rearrange{{std::move(piece)}}, {x}, shape);
}

}  // namespace

Term Reshape(const Term& x, Shape shape) {
  return x.emitter->View(x.buffer, std::move(shape));
}

Term Transpose(const Term& x, const std::vector<int>& axes) {
  const Shape strides = DenseStrides(x.shape);
  Shape shape;
  Strided from;
  for (const int axis : axes) {
    shape.push_back(x.shape[axis]);
    from.strides.push_back(strides[axis]);
  }
  return Extract(x, shape, std::move(from));
}

Term Slice(const Term& x, int axis, int64_t start, int64_t count,
           int64_t step) {
  Shape shape = x.shape;
  shape[axis] = count;
  Strided from{0, DenseStrides(x.shape)};
  from.offset = start * from.strides[axis];
  from.strides[axis] *= step;
  return Extract(x, shape, std::move(from));
}

Term Concat(const std::vector<Term>& parts, int axis) {
  if (parts.size() == 1) return parts[0];
  Shape shape = parts[0].shape;
  shape[axis] = 0;
  for (const Term& part : parts) shape[axis] += part.shape[axis];
  Rearrange join;
  Strided to{0, DenseStrides(shape)};
  for (const Term& part : parts) {
    join.pieces.push_back(
        PieceOf(part.shape, {0, DenseStrides(part.shape)}, to));
    to.offset += part.shape[axis] * to.strides[axis];
  }
  return parts[0].emitter->Emit(std::move(join), parts, shape);
}

Term Pad(const Term& x, const Shape& before, const Shape& after, float value) {
  Shape shape = x.shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape[axis] += before[axis] + after[axis];
  }
  Strided to{0, DenseStrides(shape)};
  for (int axis = 0; axis < x.rank(); ++axis) {
    to.offset += before[axis] * to.strides[axis];
  }
  return x.emitter->Emit(
      Rearrange{{PieceOf(x.shape, {0, DenseStrides(x.shape)}, to)}, value}, {x},
      shape);
}

Term Take(const Term& table, int axis, const Term& ids, Lookup lookup) {
  Emitter& emitter = *table.emitter;
  const Term own_ids = Batched(ids);
  lookup.length = table.shape[axis];
  lookup.count = ids.size();

  // A later layer could drop the NaN that a bad id gives, so it is also looked
  // up in a table of zeros that nothing else reads.
  lookup.outer = lookup.inner = 1;
  const Term zeros = emitter.Constant(Tensor::Filled({lookup.length}, 0));
  const Term guard = emitter.Emit(lookup, {zeros, own_ids}, ids.shape);
  emitter.program().guards.push_back(guard.buffer);

  lookup.inner = DenseStrides(table.shape)[axis];
  lookup.outer = table.size() / lookup.length / lookup.inner;
  Shape shape = table.shape;
  shape.insert(shape.erase(shape.begin() + axis), ids.shape.begin(),
               ids.shape.end());
  return emitter.Emit(lookup, {table, own_ids}, shape);
}

}  // namespace reflexd::ops
