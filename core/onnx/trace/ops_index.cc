// Operators that read or write by index. All of them become gathers and masks.

#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref Flat(Program& p, Ref x) { return p.Reshape(x, {x->size()}); }

// 0, 1, 2 and so on, along one of `rank` axes.
Ref Places(Program& p, int64_t length, int64_t axis, int64_t rank) {
  Shape shape(rank, 1);
  shape[axis] = length;
  return p.Integers(shape, [](int64_t i) { return i; });
}

// `indices` times `stride`. As a look-up it turns negative indices around, and
// an index out of range fails instead of reading a neighbour.
Ref Offsets(Program& p, Ref indices, int64_t length, int64_t stride) {
  return p.Gather(p.Integers({length}, [&](int64_t i) { return i * stride; }),
                  indices, 0);
}

// For each of `indices`, the place in the flattened `x` that it names.
Ref ElementPlaces(Program& p, Ref x, Ref indices, int64_t axis) {
  const Ints strides = Strides(x->shape);
  Ref others = p.Scalar(0, Type::kInt64);
  for (int64_t other = 0; other < x->rank(); ++other) {
    if (indices->rank() != x->rank() ||
        (other != axis && indices->shape[other] > x->shape[other])) {
      Refuse("indices of shape %s do not fit shape %s",
             ShapeText(indices->shape), ShapeText(x->shape));
    }
    if (other == axis) continue;
    others =
        p.Add(others, p.Mul(Places(p, indices->shape[other], other, x->rank()),
                            static_cast<double>(strides[other])));
  }
  return p.Add(Offsets(p, indices, x->shape[axis], strides[axis]), others);
}

// `x` with the axes that `indices` address as one, and the places along it.
std::pair<Ref, Ref> SlicePlaces(Program& p, Ref x, Ref indices) {
  const int64_t last = Axis(-1, indices->rank());
  const int64_t depth = indices->shape[last];
  if (depth < 1 || depth > x->rank()) {
    Refuse("indices of shape %s do not fit shape %s", ShapeText(indices->shape),
           ShapeText(x->shape));
  }
  Ref places = nullptr;
  for (int64_t axis = 0; axis < depth; ++axis) {
    const Ref offsets =
        Offsets(p, p.Slice(indices, last, axis, 1), x->shape[axis],
                Product(x->shape, axis + 1, depth));
    places = places == nullptr ? offsets : p.Add(places, offsets);
  }
  Shape shape(x->shape.begin() + depth - 1, x->shape.end());
  shape[0] = Product(x->shape, 0, depth);
  return {p.Reshape(x, shape), p.Reshape(places, {indices->shape.begin(),
                                                  indices->shape.end() - 1})};
}

// What an update makes of the value that it lands on.
Ref Updated(Program& p, const std::string& reduction, Ref old, Ref update) {
  if (reduction == "none") return update;
  if (reduction == "add") return p.Add(old, update);
  if (reduction == "mul") return p.Mul(old, update);
  if (reduction == "max") return p.Binary("maximum", old, update);
  if (reduction == "min") return p.Binary("minimum", old, update);
  Refuse("reduction %s is not supported", Quote(reduction));
}

// `x` with `updates` at `places` of its first axis.
Ref Overwrite(Program& p, NodeReader& node, Ref x, Ref places, Ref updates) {
  const std::string reduction = node.Text("reduction", "none");
  const int64_t length = x->shape[0];
  const int64_t count = places->size();
  Shape shape = x->shape;
  shape[0] = count;
  updates = p.Reshape(updates, shape);
  if (!places->constant()) {
    places = Flat(p, places);
    const Ref all = Places(p, length, 0, x->rank());
    for (int64_t i = 0; i < count; ++i) {
      x = p.Select(p.Binary("equal", all, p.Slice(places, 0, i, 1)),
                   Updated(p, reduction, x, p.Slice(updates, 0, i, 1)), x);
    }
    return x;
  }
  // In rounds, each of which updates a place once at most.
  p.budget().SpendBytes(2 * (length + count) * int64_t{sizeof(int64_t)});
  std::vector<Ints> rounds;
  Ints hits(length);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t round = hits[places->values->ints[i]]++;
    if (round == kMaxUnrolledSteps) {
      Refuse("it updates one place more than the limit of %d times",
             kMaxUnrolledSteps);
    }
    if (round == std::ssize(rounds)) rounds.emplace_back();
    rounds[round].push_back(i);
  }
  for (const Ints& round : rounds) {
    const Ints targets = Take(places->values->ints, round);
    const Ref changed = Updated(p, reduction, p.Gather(x, p.List(targets), 0),
                                p.Gather(updates, p.List(round), 0));
    Ints sources = Iota(length);
    for (int64_t i = 0; i < std::ssize(targets); ++i)
      sources[targets[i]] = length + i;
    x = p.Gather(p.Concat({x, changed}, 0), p.List(std::move(sources)), 0);
  }
  return x;
}

Ref GatherAlongAxis(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  return p.Gather(x, node.Input(1), Axis(node.Int("axis", 0), x->rank()));
}

Ref GatherElements(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", 0), x->rank());
  return p.Gather(Flat(p, x), ElementPlaces(p, x, node.Input(1), axis), 0);
}

Ref GatherNd(Program& p, NodeReader& node) {
  Ref indices = node.Input(1);
  const int64_t shared = node.Int("batch_dims", 0);
  if (shared < 0 || shared >= indices->rank()) {
    Refuse("%d batch_dims do not fit its indices", shared);
  }
  // Each shared axis is indexed by the place along it.
  Shape column = indices->shape;
  column.back() = 1;
  for (int64_t axis = shared - 1; axis >= 0; --axis) {
    const Ref places = Places(p, column[axis], axis, indices->rank());
    indices =
        p.Concat({p.Expand(places, column), p.Cast(indices, Type::kInt64)},
                 indices->rank() - 1);
  }
  const auto [rows, places] = SlicePlaces(p, node.Input(0), indices);
  return p.Gather(rows, places, 0);
}

Ref ScatterElements(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", 0), x->rank());
  const Ref places = ElementPlaces(p, x, node.Input(1), axis);
  return p.Reshape(Overwrite(p, node, Flat(p, x), places, node.Input(2)),
                   x->shape);
}

Ref ScatterNd(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const auto [rows, places] = SlicePlaces(p, x, node.Input(1));
  return p.Reshape(Overwrite(p, node, rows, places, node.Input(2)), x->shape);
}

Ref OneHot(Program& p, NodeReader& node) {
  Ref indices = p.Cast(node.Input(0), Type::kInt64);
  const int64_t depth =
      p.Cast(p.Reshape(node.Known(1), {}), Type::kInt64)->values->ints[0];
  const Ref values = p.Reshape(node.Input(2), {2});
  const int64_t axis = Axis(node.Int("axis", -1), indices->rank() + 1);
  Shape shape = indices->shape;
  shape.insert(shape.begin() + axis, 1);
  indices = p.Reshape(indices, shape);
  const Ref places = Places(p, depth, axis, indices->rank());
  // A negative index counts from the end, and one out of range sets nothing.
  const Ref hot = p.Binary(
      "maximum", p.Binary("equal", indices, places),
      p.Binary("equal", indices, p.Sub(places, static_cast<double>(depth))));
  return p.Select(hot, p.Slice(values, 0, 1, 1), p.Slice(values, 0, 0, 1));
}

// Each entry's rank is the number of those that come before it, so the work
// grows with the square of the axis.
Ref TopK(Program& p, NodeReader& node) {
  node.Ignore({"sorted"});
  const Ref x = node.Input(0);
  const int64_t axis = Axis(node.Int("axis", -1), x->rank());
  const int64_t length = x->shape[axis];
  const int64_t k = node.opset() < 10 ? node.Int("k") : node.KnownInt(1);
  if (k < 1 || k > length) Refuse("%d entries have no top %d", length, k);
  const int64_t outer = Product(x->shape, 0, axis);
  const int64_t inner = Product(x->shape, axis + 1, x->rank());
  Ref own = p.Reshape(x, {outer, 1, length, inner});
  Ref other = p.Reshape(x, {outer, length, 1, inner});
  if (node.Int("largest", 1) != 0) std::swap(own, other);
  const Ref earlier =
      p.Binary("less", Places(p, length, 1, 4), Places(p, length, 2, 4));
  const Ref before = p.Select(earlier, p.Binary("less_equal", other, own),
                              p.Binary("less", other, own));
  const Ref ranks = p.Reduce("sum", p.Cast(before, Type::kInt64), {1});
  Shape shape = x->shape;
  shape[axis] = k;
  const Ref indices = p.Reshape(
      p.Reduce("argmax", p.Binary("equal", ranks, Places(p, k, 1, 4)), {2}),
      shape);
  node.further_outputs = {indices};
  return p.Gather(Flat(p, x), ElementPlaces(p, x, indices, axis), 0);
}

// Of a constant, since the result's shape depends on the values.
Ref NonZero(Program& p, NodeReader& node) {
  const Ref x = node.Known(0);
  const int64_t size = x->size();
  p.budget().SpendBytes(size * int64_t{sizeof(int64_t)});
  Ints places;
  for (int64_t i = 0; i < size; ++i) {
    if (x->at(i) != 0) places.push_back(i);
  }
  const int64_t count = std::ssize(places);
  const Ints strides = Strides(x->shape);
  return p.Integers({x->rank(), count}, [&](int64_t i) {
    return places[i % count] / strides[i / count] % x->shape[i / count];
  });
}

// For each element of the last two axes, its column minus its row.
Ref Diagonals(Program& p, Ref x) {
  const int64_t rows = x->shape[Axis(-2, x->rank())];
  return p.Sub(Places(p, x->shape.back(), 1, 2), Places(p, rows, 0, 2));
}

Ref Trilu(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref k = p.List({node.OptionalInput(1) ? node.KnownInt(1) : 0});
  const Ref kept = node.Int("upper", 1) != 0
                       ? p.Binary("less_equal", k, Diagonals(p, x))
                       : p.Binary("less_equal", Diagonals(p, x), k);
  return p.Select(kept, x, p.Scalar(0, x->type));
}

Ref EyeLike(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  const Ref diagonals = Diagonals(p, x);
  return p.Cast(p.Binary("equal", diagonals, p.List({node.Int("k", 0)})),
                node.TypeNamed("dtype", x->type));
}

}  // namespace

void AddIndexOperators(Operators& operators) {
  operators.insert({{"EyeLike", EyeLike},
                    {"Gather", GatherAlongAxis},
                    {"GatherElements", GatherElements},
                    {"GatherND", GatherNd},
                    {"NonZero", NonZero},
                    {"OneHot", OneHot},
                    {"Scatter", ScatterElements},
                    {"ScatterElements", ScatterElements},
                    {"ScatterND", ScatterNd},
                    {"TopK", TopK},
                    {"Trilu", Trilu}});
}

}  // namespace reflexd::onnx_import
