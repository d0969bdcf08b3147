#include "core/onnx/terms/program.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/graph/builder.h"
#include "core/onnx/terms/fold.h"

namespace reflexd::onnx_import {
namespace {

constexpr size_t kMaxTerms = 750'000;

bool HasWeights(Op op) {
  return op == Op::kDense || op == Op::kConvolution || op == Op::kLayerNorm ||
         op == Op::kBatchNorm || op == Op::kGru || op == Op::kLstm;
}

void CheckAxis(Ref x, int64_t axis) {
  if (axis < 0 || axis >= x->rank()) {
    Refuse("shape %s has no axis %d", ShapeText(x->shape), axis);
  }
}

Shape WithLength(Shape shape, int64_t axis, int64_t length) {
  shape[axis] = length;
  return shape;
}

}  // namespace

Term& Program::NewTerm(Recipe recipe) {
  if (terms_.size() == kMaxTerms) {
    Refuse("the model has more than the limit of %d operations", kMaxTerms);
  }
  budget_.SpendBytes(std::ssize(recipe.inputs) * 2 * int64_t{sizeof(void*)});
  Term& term = terms_.emplace_back(Term{std::move(recipe)});
  term.id = static_cast<int>(terms_.size());
  term.origin = origin_;
  term.learned = HasWeights(term.op);
  if (term.op == Op::kRandom || term.op == Op::kSample) term.random = &term;
  if (term.op == Op::kTurn) term.turn = &term;
  term.fed = term.op == Op::kInput || term.random != nullptr;
  for (const Ref input : term.inputs) {
    if (term.turn == nullptr && term.op != Op::kLoop) term.turn = input->turn;
    term.fed |= input->fed;
    if (term.random == nullptr) term.random = input->random;
    term.learned |= input->learned;
  }
  return term;
}

Ref Program::Make(Recipe recipe) {
  const bool known = !recipe.inputs.empty() &&
                     std::ranges::all_of(recipe.inputs, &Term::constant);
  const int64_t size =
      CheckedSize(recipe.shape, known ? kMaxParameterCount : kMaxValueSize);
  if (size == 0) {
    return Constant(recipe.type, recipe.shape, std::make_shared<Values>());
  }
  if (const auto found = made_.find(recipe); found != made_.end()) {
    return found->second;
  }
  auto values = known ? Fold(recipe, budget_) : nullptr;
  Ref term = nullptr;
  if (values == nullptr) {
    term = &NewTerm(recipe);
  } else if (size <= kSmallConstant) {
    term = Constant(recipe.type, recipe.shape, std::move(values));
  } else {
    // A term of its own, even if it has the values of its input.
    Term& folded = NewTerm({.type = recipe.type, .shape = recipe.shape});
    folded.values = std::move(values);
    term = &folded;
  }
  const auto made = made_.emplace(std::move(recipe), term).first;
  if (term->constant()) folded_.emplace(term, &made->first);
  return term;
}

Ref Program::Constant(Type type, Shape shape,
                      std::shared_ptr<const Values> values) {
  const bool small = CheckedSize(shape, kMaxParameterCount) <= kSmallConstant;
  Recipe recipe{.type = type, .shape = std::move(shape)};
  if (small) {
    recipe.numbers = values->ints;
    for (const float x : values->floats) {
      recipe.numbers.push_back(std::bit_cast<int32_t>(x));
    }
  } else {
    // A loop's body or a function gives the same tensor each time that it runs.
    recipe.numbers = {reinterpret_cast<intptr_t>(values.get())};
  }
  if (const auto found = made_.find(recipe); found != made_.end()) {
    return found->second;
  }
  Term& term = NewTerm(recipe);
  term.values = std::move(values);
  made_.emplace(std::move(recipe), &term);
  return &term;
}

Ref Program::Scalar(double value, Type type) {
  if (type == Type::kFloat) {
    return Floats({}, [&](int64_t) { return static_cast<float>(value); });
  }
  const auto whole = static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62));
  return Integers(
      {}, [&](int64_t) { return whole; }, type);
}

Ref Program::List(Ints values) {
  return Integers({std::ssize(values)}, [&](int64_t i) { return values[i]; });
}

Ref Program::Floats(const Shape& shape,
                    const std::function<float(int64_t)>& value) {
  const int64_t size = CheckedSize(shape, kMaxParameterCount);
  budget_.SpendBytes(size * int64_t{sizeof(float)});
  auto values = std::make_shared<Values>();
  values->floats.resize(size);
  for (int64_t i = 0; i < size; ++i) values->floats[i] = value(i);
  return Constant(Type::kFloat, shape, std::move(values));
}

Ref Program::Integers(const Shape& shape,
                      const std::function<int64_t(int64_t)>& value, Type type) {
  const int64_t size = CheckedSize(shape, kMaxParameterCount);
  budget_.SpendBytes(size * int64_t{sizeof(int64_t)});
  auto values = std::make_shared<Values>();
  values->ints.resize(size);
  for (int64_t i = 0; i < size; ++i) values->ints[i] = value(i);
  return Constant(type, shape, std::move(values));
}

Ref Program::Turn(int64_t turns) {
  return Make({.op = Op::kTurn,
               .type = Type::kInt64,
               .numbers = {loop_count_++, turns}});
}

Ref Program::Random(const std::string& op, Distribution distribution,
                    Shape shape) {
  return Make({.op = Op::kRandom,
               .shape = std::move(shape),
               .inputs = loops_.turn ? Refs{loops_.turn} : Refs(),
               .function = op,
               .numbers = {draws_++, static_cast<int64_t>(distribution)}});
}

Ref Program::Cast(Ref x, Type type) {
  if (x->type == type) return x;
  if (type == Type::kBool) return Not(Binary("equal", x, 0.0));
  if (type == Type::kFloat && x->is(Op::kCast, kQuantizedSum)) {
    return x->inputs[0];
  }
  if (x->type == Type::kFloat && has_doubles_) return CastExactly(x, type);
  return Make({Op::kCast, type, x->shape, {Unary("trunc", x)}});
}

Ref Program::CastExactly(Ref x, Type type) {
  if (x->type == type || type == Type::kBool) return Cast(x, type);
  return Make({Op::kCast, type, x->shape, {Unary("trunc", x)}, kExactCast});
}

Ref Program::Reshape(Ref x, Shape shape) {
  if (CheckedSize(shape, kMaxParameterCount) != x->size()) {
    Refuse("shape %s cannot become %s", ShapeText(x->shape), ShapeText(shape));
  }
  if (x->op == Op::kReshape) x = x->inputs[0];
  if (x->shape == shape) return x;
  return Make({Op::kReshape, x->type, std::move(shape), {x}});
}

Ref Program::Transpose(Ref x, const Ints& axes) {
  const Ints all = Iota(x->rank());
  if (axes.size() != all.size() || !std::ranges::is_permutation(axes, all)) {
    Refuse("%s is not an order of the axes of shape %s", ShapeText(axes),
           ShapeText(x->shape));
  }
  if (x->op == Op::kTranspose) {
    return Transpose(x->inputs[0], Take(x->axes, axes));
  }
  Ints moved = axes;
  std::erase_if(moved, [&](int64_t axis) { return x->shape[axis] == 1; });
  const Shape shape = Take(x->shape, axes);
  if (std::ranges::is_sorted(moved)) return Reshape(x, shape);
  return Make({Op::kTranspose, x->type, shape, {x}, "", axes});
}

Ref Program::SwapLastAxes(Ref x) {
  CheckAxis(x, 1);
  Ints axes = Iota(x->rank());
  std::swap(axes.end()[-1], axes.end()[-2]);
  return Transpose(x, axes);
}

Ref Program::Slice(Ref x, int64_t axis, int64_t start, int64_t count,
                   int64_t step) {
  CheckAxis(x, axis);
  const int64_t length = x->shape[axis];
  if (count == 1) step = 1;
  const auto inside = [&](int64_t i) { return i >= 0 && i < length; };
  if (count != 0 && !(inside(start) && count > 0 && inside(count - 1) &&
                      inside(start + (count - 1) * step))) {
    Refuse("axis %d of shape %s does not have %d entries from %d on", axis,
           ShapeText(x->shape), count, start);
  }
  if (count == length && step == 1) return x;
  if (x->op == Op::kConcat && x->axes[0] == axis && step == 1) {
    int64_t offset = 0;
    for (const Ref part : x->inputs) {
      if (offset == start && part->shape[axis] == count) return part;
      offset += part->shape[axis];
    }
  }
  return Make({Op::kSlice,
               x->type,
               WithLength(x->shape, axis, count),
               {x},
               "",
               {axis},
               {start, step}});
}

Ref Program::Concat(const Refs& parts, int64_t axis) {
  Refs kept = parts;
  std::erase_if(kept, [](Ref part) { return part->size() == 0; });
  if (kept.empty()) kept = parts;
  if (kept.empty()) Refuse("it joins nothing");
  const Ref first = kept[0];
  CheckAxis(first, axis);
  Shape shape = WithLength(first->shape, axis, 0);
  for (const Ref part : kept) {
    if (part->type != first->type) Refuse("it joins values of different types");
    if (part->rank() != first->rank() ||
        WithLength(part->shape, axis, shape[axis]) != shape) {
      Refuse("shapes %s and %s cannot be joined on axis %d",
             ShapeText(first->shape), ShapeText(part->shape), axis);
    }
    shape[axis] += part->shape[axis];
  }
  if (kept.size() == 1) return first;
  if (first->shape[axis] == 1 &&
      std::ranges::count(kept, first) == std::ssize(kept)) {
    return Expand(first, shape);
  }
  return Make({Op::kConcat, first->type, shape, kept, "", {axis}});
}

Ref Program::Expand(Ref x, const Shape& shape) {
  CheckedSize(shape, kMaxParameterCount);
  const Shape result = Broadcast(x->shape, shape);
  x = Reshape(x, WithRank(x->shape, std::ssize(result)));
  return x->shape == result ? x : Make({Op::kExpand, x->type, result, {x}});
}

Ref Program::Pad(Ref x, Ints before, Ints after, Ref value) {
  if (!value->constant() || value->size() != 1) {
    Refuse("the value that pads must be one constant");
  }
  value = Cast(Reshape(value, {}), x->type);
  Shape shape = x->shape;
  for (int64_t axis = 0; axis < x->rank(); ++axis) {
    for (const int64_t count : {before[axis], after[axis]}) {
      if (count < -kMaxValueSize || count > kMaxValueSize) {
        Refuse("a padding of %d is beyond the limit of %d", count,
               kMaxValueSize);
      }
    }
    const int64_t front = std::max<int64_t>(0, -before[axis]);
    const int64_t back = std::max<int64_t>(0, -after[axis]);
    x = Slice(x, axis, front, x->shape[axis] - front - back);
    before[axis] += front;
    after[axis] += back;
    shape[axis] = before[axis] + x->shape[axis] + after[axis];
  }
  if (shape == x->shape) return x;
  // The layer's value is finite.
  if (!x->constant() && std::isfinite(value->at(0))) {
    return Make({Op::kPad, x->type, shape, {x, value}, "", {}, before});
  }
  for (int64_t axis = 0; axis < x->rank(); ++axis) {
    x = Concat({Expand(value, WithLength(x->shape, axis, before[axis])), x,
                Expand(value, WithLength(x->shape, axis, after[axis]))},
               axis);
  }
  return x;
}

Ref Program::GatherKnown(Ref x, Ref indices, int64_t axis) {
  const int64_t length = x->shape[axis];
  indices = Integers(indices->shape, [&](int64_t i) {
    const int64_t index = indices->values->ints[i];
    if (index < -length || index >= length) {
      Refuse("index %d is outside axis %d of shape %s", index, axis,
             ShapeText(x->shape));
    }
    return index < 0 ? index + length : index;
  });
  const Ints& list = indices->values->ints;
  const int64_t count = std::ssize(list);
  const int64_t step = count > 1 ? list[1] - list[0] : 1;
  const auto uneven = [&](int64_t a, int64_t b) { return b - a != step; };
  if (count > 0 && step != 0 &&
      std::ranges::adjacent_find(list, uneven) == list.end()) {
    return Slice(x, axis, list[0], count, step);
  }
  return Make({Op::kGather,
               x->type,
               WithLength(x->shape, axis, count),
               {x, indices},
               "",
               {axis}});
}

Ref Program::Gather(Ref x, Ref indices, int64_t axis) {
  CheckAxis(x, axis);
  if (indices->type == Type::kFloat) Refuse("its indices are not integers");
  if (x->shape[axis] > static_cast<int64_t>(kLargestWhole) &&
      !(x->constant() && indices->constant())) {
    Refuse("it indexes an axis of %d entries, and the limit is 2^24",
           x->shape[axis]);
  }
  Shape shape = x->shape;
  shape.insert(shape.erase(shape.begin() + axis), indices->shape.begin(),
               indices->shape.end());
  indices = Reshape(indices, {indices->size()});
  if (indices->constant()) return Reshape(GatherKnown(x, indices, axis), shape);
  return Reshape(Make({Op::kGather,
                       x->type,
                       WithLength(x->shape, axis, indices->size()),
                       {x, indices},
                       "",
                       {axis}}),
                 shape);
}

Ref Program::Unary(const std::string& function, Ref x, float alpha) {
  if (x->type != Type::kFloat) {
    for (const char* rounding : {"trunc", "floor", "ceil", "round"}) {
      if (function == rounding) return x;
    }
    if (function != "abs" && function != "negate" && function != "sign" &&
        function != "relu") {
      return CastExactly(Unary(function, CastExactly(x, Type::kFloat), alpha),
                         x->type);
    }
  }
  return Make({Op::kUnary, x->type, x->shape, {x}, function, {}, {}, alpha});
}

// Null unless there is something cheaper than a general power.
Ref Program::KnownPower(Ref x, float exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return Mul(x, x);
  if (exponent == 3) return Mul(Mul(x, x), x);
  if (x->type != Type::kFloat) return nullptr;
  if (exponent == 0.5F) return Unary("sqrt", x);
  if (exponent == -1) return Div(Scalar(1), x);
  if (exponent == -0.5F) return Div(Scalar(1), Unary("sqrt", x));
  return nullptr;
}

Ref Program::Binary(const std::string& function, Ref a, Ref b) {
  const Shape shape = Broadcast(a->shape, b->shape);
  if (function == "power" && b->constant() && b->size() == 1) {
    if (const Ref cheap = KnownPower(a, b->at(0))) return Reshape(cheap, shape);
  }
  if (a->type == Type::kFloat || b->type == Type::kFloat) {
    a = Cast(a, Type::kFloat);
    b = Cast(b, Type::kFloat);
  }
  const bool compares = function.starts_with("less") || function == "equal";
  return Make(
      {Op::kBinary, compares ? Type::kBool : a->type, shape, {a, b}, function});
}

Ref Program::Binary(const std::string& function, Ref a, double b) {
  if (a->type != Type::kFloat && b != std::trunc(b)) {
    Refuse("it combines integers with the fraction %g; cast them to float", b);
  }
  return Binary(function, a, Scalar(b, a->type));
}

Ref Program::Select(Ref condition, Ref a, Ref b) {
  if (a->type != b->type)
    Refuse("it chooses between values of different types");
  const Shape shape =
      Broadcast(condition->shape, Broadcast(a->shape, b->shape));
  if (condition->constant() && condition->size() == 1) {
    return Expand(condition->at(0) != 0 ? a : b, shape);
  }
  return Make({Op::kSelect, a->type, shape, {condition, a, b}});
}

Ref Program::Reduce(const std::string& method, Ref x, Ints axes) {
  Shape shape = x->shape;
  for (const int64_t axis : axes) {
    CheckAxis(x, axis);
    shape[axis] = 1;
  }
  if (x->size() == 0 && ElementCount(shape) > 0) {
    // The result is what the method starts from, if a Scalar can hold that.
    const bool extreme = method == "max" || method == "min";
    if (method != "sum" && (!extreme || BitsOf(x->type) == 64)) {
      Refuse("it reduces an empty axis");
    }
    const Interval range = RangeOf(x->type);
    const double start = method == "max"   ? range.lowest
                         : method == "min" ? range.highest
                                           : 0;
    return Expand(Scalar(start, x->type), shape);
  }
  std::ranges::sort(axes);
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  const bool index = method.starts_with("arg");
  if (shape == x->shape) {
    return index ? Expand(Scalar(0, Type::kInt64), shape) : x;
  }
  if (method == "mean" && x->type != Type::kFloat) {
    return Div(Reduce("sum", x, axes),
               static_cast<double>(ElementCount(Take(x->shape, axes))));
  }
  return Make(
      {Op::kReduce, index ? Type::kInt64 : x->type, shape, {x}, method, axes});
}

Ref Program::Softmax(const std::string& function, Ref x, int64_t axis) {
  CheckAxis(x, axis);
  x = Cast(x, Type::kFloat);
  if (!x->constant()) {
    return Make({Op::kSoftmax, x->type, x->shape, {x}, function, {axis}});
  }
  const Ref shifted = Sub(x, Reduce("max", x, {axis}));
  const Ref sum = Reduce("sum", Unary("exp", shifted), {axis});
  return function == "softmax" ? Div(Unary("exp", shifted), sum)
                               : Sub(shifted, Unary("log", sum));
}

Ref Program::SumProducts(Recipe recipe) {
  const Type type = recipe.type;
  const auto folds = [&](Ref x) { return x->constant() && x->type == type; };
  if (std::ranges::all_of(recipe.inputs, folds)) return Make(std::move(recipe));
  for (Ref& input : recipe.inputs) input = Cast(input, Type::kFloat);
  recipe.type = Type::kFloat;
  const Ref sums = Make(std::move(recipe));
  if (type == Type::kFloat) return sums;
  return Make({Op::kCast, type, sums->shape, {sums}, kExactCast});
}

Ref Program::Dense(Ref x, Ref weights, Ref bias) {
  if (x->rank() == 0 || weights->rank() != 2 || weights->size() == 0 ||
      x->shape.back() != weights->shape[1] ||
      (bias != nullptr && bias->shape != Shape{weights->shape[0]})) {
    Refuse("shape %s does not fit weights of %s, as [out, in], or their bias",
           ShapeText(x->shape), ShapeText(weights->shape));
  }
  Refs inputs = {x, weights};
  if (bias != nullptr) inputs.push_back(bias);
  const Shape shape = WithLength(x->shape, x->rank() - 1, weights->shape[0]);
  return SumProducts({Op::kDense, x->type, shape, inputs});
}

Ref Program::MatMul(Ref a, Ref b) {
  if (a->rank() == 0 || b->rank() == 0 || a->shape.back() == 0 ||
      a->shape.back() != b->shape[std::max<int64_t>(0, b->rank() - 2)]) {
    Refuse("shapes %s and %s cannot be multiplied", ShapeText(a->shape),
           ShapeText(b->shape));
  }
  if (b->constant() && b->rank() == 2) return Dense(a, SwapLastAxes(b));
  if (a->rank() == 1 || b->rank() == 1) {
    const bool column = b->rank() == 1;
    const Ref product = column ? MatMul(a, Reshape(b, {b->size(), 1}))
                               : MatMul(Reshape(a, {1, a->size()}), b);
    Shape shape = product->shape;
    shape.erase(shape.end() - (column ? 1 : 2));
    return Reshape(product, shape);
  }
  if (a->constant() && a->rank() == 2) {
    return SwapLastAxes(Dense(SwapLastAxes(b), a));
  }
  a = Reshape(a, WithRank(a->shape, b->rank()));
  b = Reshape(b, WithRank(b->shape, a->rank()));
  const Shape shape = Broadcast(WithLength(a->shape, a->rank() - 1, 1),
                                WithLength(b->shape, b->rank() - 2, 1));
  return SumProducts({Op::kMatMul, a->type, shape, {a, b}});
}

}  // namespace reflexd::onnx_import
