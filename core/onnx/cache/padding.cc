#include "core/onnx/cache/padding.h"

#include <algorithm>

#include "core/graph/builder.h"

namespace reflexd::onnx_import {
namespace {

// The index in a tensor of shape `to` for an index in one of shape `from`. A
// place beyond an axis becomes its last.
int64_t NearestIndex(int64_t index, const Shape& from, const Shape& to) {
  int64_t nearest = 0;
  int64_t stride = 1;
  for (size_t axis = from.size(); axis-- > 0;) {
    nearest += std::min(index % from[axis], to[axis] - 1) * stride;
    index /= from[axis];
    stride *= to[axis];
  }
  return nearest;
}

// Whether `part` is the start of `whole`, as a range or a slice of a table is.
bool IsStartOf(const SeenTensor& part, const SeenTensor& whole) {
  const Values& a = *part.values;
  const Values& b = *whole.values;
  const int64_t size = ElementCount(part.shape);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t at = NearestIndex(i, part.shape, whole.shape);
    if (part.type == Type::kFloat ? a.floats[i] != b.floats[at]
                                  : a.ints[i] != b.ints[at]) {
      return false;
    }
  }
  return true;
}

// The last of each step's entries, or 0 if it has none.
Ints LastPlaces(Ints counts) {
  for (int64_t& count : counts) count = std::max<int64_t>(0, count - 1);
  return counts;
}

}  // namespace

StepLengths LengthsOf(const std::vector<const SeenTensor*>& steps) {
  StepLengths lengths(steps[0]->shape.size());
  for (const SeenTensor* tensor : steps) {
    if (tensor->shape.size() != lengths.size()) {
      Refuse(
          "the number of its axes depends on the cache's length; name the axes "
          "that are squeezed");
    }
    for (size_t axis = 0; axis < lengths.size(); ++axis)
      lengths[axis].push_back(tensor->shape[axis]);
  }
  return lengths;
}

Shape PaddedShape(const StepLengths& lengths) {
  Shape shape;
  for (const Ints& axis : lengths) shape.push_back(std::ranges::max(axis));
  return shape;
}

bool Varies(const Ints& by_step) {
  return std::ranges::count(by_step, by_step[0]) != std::ssize(by_step);
}

Ref Padding::Positions(int64_t length, int64_t axis, int64_t rank) {
  Ref& positions = positions_[length];
  if (positions == nullptr) positions = p_.Integers({length}, std::identity());
  Shape shape(rank, 1);
  shape[axis] = length;
  return p_.Reshape(positions, shape);
}

Ref Padding::LookUp(Ref table) {
  const auto equal = std::ranges::find_if(tables_, [&](Ref other) {
    return other->type == table->type && other->shape == table->shape &&
           other->values->ints == table->values->ints &&
           other->values->floats == table->values->floats;
  });
  return p_.Gather(
      equal != tables_.end() ? *equal : tables_.emplace_back(table), step_, 0);
}

Ref Padding::Number(const Ints& by_step) {
  return Varies(by_step) ? LookUp(p_.List(by_step))
                         : p_.Reshape(p_.List({by_step[0]}), {});
}

Ref Padding::Constant(const std::vector<const SeenTensor*>& steps) {
  const Shape shape = PaddedShape(LengthsOf(steps));
  const Type type = steps[0]->type;
  const int64_t size = CheckedSize(shape, kMaxValueSize);
  p_.budget().SpendWork(size * std::ssize(steps));
  if (std::ranges::any_of(steps,
                          [](const SeenTensor* x) { return !x->values; }))
    Refuse("it is constant for only some lengths of the cache");
  const auto whole = std::ranges::find(steps, shape, &SeenTensor::shape);
  if (whole != steps.end() &&
      std::ranges::all_of(
          steps, [&](const SeenTensor* x) { return IsStartOf(*x, **whole); })) {
    return p_.Constant(type, shape, (*whole)->values);
  }
  if (size > kMaxValueSize / std::ssize(steps)) {
    Refuse(
        "it needs %d values for each length of the cache, and the limit is %d "
        "in all; lower the option cache-length",
        size, kMaxValueSize);
  }
  // Real values as padding keep what is computed from it finite.
  const auto entry = [&]<typename T>(std::vector<T> Values::*numbers) {
    return [&, numbers](int64_t i) {
      const SeenTensor& x = *steps[i / size];
      const std::vector<T>& own = *x.values.*numbers;
      return own.empty() ? T{} : own[NearestIndex(i % size, shape, x.shape)];
    };
  };
  const Shape rows = {std::ssize(steps), size};
  return p_.Reshape(LookUp(type == Type::kFloat
                               ? p_.Floats(rows, entry(&Values::floats))
                               : p_.Integers(rows, entry(&Values::ints), type)),
                    shape);
}

Ref Padding::Fill(const Padded& x, const Ints& axes, Ref value) {
  Ref filled = x.term;
  for (const int64_t axis : axes) {
    if (!Varies(x.lengths[axis])) continue;
    const Ref places = Positions(filled->shape[axis], axis, filled->rank());
    filled = p_.Select(p_.Binary("less", places, Number(x.lengths[axis])),
                       filled, value);
  }
  return filled;
}

Ref Padding::Fit(Ref x, int64_t axis, int64_t length) {
  // A cache's past is cut from a buffer that is as long as its present.
  if (x->op == Op::kSlice && x->axes[0] == axis && x->numbers == Ints{0, 1})
    x = x->inputs[0];
  Ints after(x->rank());
  after[axis] = length - x->shape[axis];
  return p_.Pad(x, Ints(x->rank()), after, p_.Scalar(0));
}

Ref Padding::Cut(Ref x, int64_t axis, const Ints& starts, const Ints& strides,
                 const Ints& counts) {
  const auto longest = std::ranges::max_element(counts) - counts.begin();
  bool fixed = true;
  for (size_t step = 0; step < counts.size(); ++step) {
    fixed &= (counts[step] < 1 || starts[step] == starts[longest]) &&
             (counts[step] < 2 || strides[step] == strides[longest]);
  }
  if (fixed)
    return p_.Slice(x, axis, starts[longest], counts[longest],
                    strides[longest]);
  const Ref places = p_.Binary("minimum", Positions(counts[longest]),
                               Number(LastPlaces(counts)));
  // An empty part may start past the end, where a look-up would fail the row.
  Ints firsts = starts;
  for (size_t step = 0; step < counts.size(); ++step) {
    if (counts[step] < 1) firsts[step] = 0;
  }
  return p_.Gather(x, p_.Add(Number(firsts), p_.Mul(places, Number(strides))),
                   axis);
}

Padded Padding::Join(const std::vector<Padded>& parts, int64_t axis) {
  Padded joined = {nullptr, parts[0].lengths};
  Ints& total = joined.lengths[axis];
  std::ranges::fill(total, 0);
  Refs terms;
  std::vector<Ints> ends;
  bool has_gaps = false;
  for (const Padded& part : parts) {
    terms.push_back(part.term);
    has_gaps |= &part != &parts.back() && Varies(part.lengths[axis]);
    std::ranges::transform(total, part.lengths[axis], total.begin(),
                           std::plus());
    ends.push_back(total);
  }
  const int64_t length = std::ranges::max(total);
  if (!has_gaps) {
    joined.term = p_.Concat(terms, axis);
  } else if (parts.size() == 2 && terms[1]->shape[axis] == 1) {
    // One new entry takes one pass over the cache.
    const Padded past = {Fit(terms[0], axis, length), parts[0].lengths};
    joined.term = Fill(past, {axis}, terms[1]);
  } else {
    const Ref places =
        p_.Binary("minimum", Positions(length), Number(LastPlaces(total)));
    Ref sources = places;
    for (size_t i = 0; i + 1 < parts.size(); ++i) {
      Ints gaps = parts[i].lengths[axis];
      for (int64_t& gap : gaps) gap = terms[i]->shape[axis] - gap;
      sources = p_.Select(p_.Binary("less", places, Number(ends[i])), sources,
                          p_.Add(sources, Number(gaps)));
    }
    joined.term = p_.Gather(p_.Concat(terms, axis), sources, axis);
  }
  return joined;
}

Ref Padding::Spread(const Padded& x, const StepLengths& result,
                    int64_t skipped) {
  Ref spread = x.term;
  const int64_t added = std::ssize(result) - spread->rank();
  if (added < 0) return spread;  // It is a setting, as Dropout's ratio is.
  for (int64_t axis = 0; axis < spread->rank() - skipped; ++axis) {
    const Ints& own = x.lengths[axis];
    const Ints& wanted = result[axis + added];
    if (spread->shape[axis] == 1 || own == wanted) continue;
    const Ref places = p_.Binary("minimum", Positions(std::ranges::max(wanted)),
                                 Number(LastPlaces(own)));
    spread = p_.Gather(spread, places, axis);
  }
  return spread;
}

}  // namespace reflexd::onnx_import
