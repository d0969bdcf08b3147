#include "core/onnx/terms/fold.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <type_traits>

#include "core/graph/element_type.h"

namespace reflexd::onnx_import {
namespace {

template <typename T>
const std::vector<T>& Numbers(Ref term) {
  if constexpr (std::is_same_v<T, float>) {
    return term->values->floats;
  } else {
    return term->values->ints;
  }
}

// Goes through a shape in row-major order, and gives each element's offset
// under other strides.
class Walk {
 public:
  Walk(const Shape& shape, Ints strides, int64_t offset = 0)
      : shape_(shape),
        strides_(std::move(strides)),
        index_(shape.size()),
        offset_(offset) {}

  static Walk Broadcasting(const Shape& from, const Shape& to) {
    const Shape padded = WithRank(from, std::ssize(to));
    Ints strides = Strides(padded);
    for (size_t axis = 0; axis < to.size(); ++axis) {
      if (padded[axis] == 1) strides[axis] = 0;
    }
    return {to, strides};
  }

  int64_t Next() {
    const int64_t current = offset_;
    for (size_t axis = shape_.size(); axis-- > 0;) {
      offset_ += strides_[axis];
      if (++index_[axis] < shape_[axis]) break;
      offset_ -= strides_[axis] * shape_[axis];
      index_[axis] = 0;
    }
    return current;
  }

 private:
  Shape shape_;
  Ints strides_;
  Ints index_;
  int64_t offset_;
};

Walk SourceOf(const Recipe& recipe) {
  const Shape& from = recipe.inputs[0]->shape;
  Ints strides = Strides(from);
  if (recipe.op == Op::kExpand) return Walk::Broadcasting(from, recipe.shape);
  if (recipe.op == Op::kTranspose) {
    return {recipe.shape, Take(strides, recipe.axes)};
  }
  int64_t& stride = strides[recipe.axes[0]];
  const int64_t offset = stride * recipe.numbers[0];
  stride *= recipe.numbers[1];
  return {recipe.shape, strides, offset};
}

template <typename T>
void Concatenate(const Recipe& recipe, T* out) {
  const int64_t outer = Product(recipe.shape, 0, recipe.axes[0]);
  for (int64_t i = 0; i < outer; ++i) {
    for (const Ref part : recipe.inputs) {
      const int64_t block = std::ssize(Numbers<T>(part)) / outer;
      out = std::copy_n(Numbers<T>(part).data() + i * block, block, out);
    }
  }
}

// The indices have been checked, and none is negative.
template <typename T>
void Gather(const Recipe& recipe, T* out) {
  const Ref x = recipe.inputs[0];
  const int64_t axis = recipe.axes[0];
  const int64_t outer = Product(x->shape, 0, axis);
  const int64_t inner = Product(x->shape, axis + 1, x->rank());
  for (int64_t i = 0; i < outer; ++i) {
    for (const int64_t index : recipe.inputs[1]->values->ints) {
      out = std::copy_n(
          Numbers<T>(x).data() + (i * x->shape[axis] + index) * inner, inner,
          out);
    }
  }
}

template <typename T>
using Unary = T (*)(T);
template <typename T>
using Binary = T (*)(T, T);

// Whole numbers wrap, as they do in ONNX Runtime.
template <typename T>
using Wrapping = std::conditional_t<std::is_same_v<T, float>, float, uint64_t>;

float Quotient(float a, float b) { return a / b; }
int64_t Quotient(int64_t a, int64_t b) {
  if (b == 0) Refuse("it divides a whole number by zero");
  return b == -1 ? static_cast<int64_t>(0 - static_cast<uint64_t>(a)) : a / b;
}

float Fmod(float a, float b) { return std::fmod(a, b); }
int64_t Fmod(int64_t a, int64_t b) {
  return b == -1 ? 0 : a - Quotient(a, b) * b;
}

float Power(float a, float b) { return std::pow(a, b); }
int64_t Power(int64_t a, int64_t b) {
  if (b < 0) return a == 1 || a == -1 ? (b % 2 == 0 ? 1 : a) : 0;
  uint64_t result = 1;
  for (auto base = static_cast<uint64_t>(a); b > 0; b /= 2, base *= base) {
    if (b % 2 == 1) result *= base;
  }
  return static_cast<int64_t>(result);
}

template <typename T>
Binary<T> BinaryFunction(const std::string& name) {
  using W = Wrapping<T>;
  static constexpr std::pair<const char*, Binary<T>> kFunctions[] = {
      {"add", [](T a, T b) { return T(W(a) + W(b)); }},
      {"subtract", [](T a, T b) { return T(W(a) - W(b)); }},
      {"multiply", [](T a, T b) { return T(W(a) * W(b)); }},
      {"divide", Quotient},
      {"power", Power},
      {"minimum", [](T a, T b) { return a < b || std::isnan(a) ? a : b; }},
      {"maximum", [](T a, T b) { return a > b || std::isnan(a) ? a : b; }},
      {"fmod", Fmod},
      {"remainder",
       [](T a, T b) {
         const T rest = Fmod(a, b);
         return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
       }},
      {"less", [](T a, T b) { return T(a < b); }},
      {"less_equal", [](T a, T b) { return T(a <= b); }},
      {"equal", [](T a, T b) { return T(a == b); }}};
  for (const auto& [known, function] : kFunctions) {
    if (name == known) return function;
  }
  Refuse("there is no operation '%s'", name);
}

template <typename T>
Unary<T> UnaryFunction(const std::string& name) {
  using W = Wrapping<T>;
  if (name == "negate") return [](T x) { return T(-W(x)); };
  if (name == "abs") return [](T x) { return x < 0 ? T(-W(x)) : x; };
  if (name == "sign") return [](T x) { return T((x > 0) - (x < 0)); };
  if (name == "relu") return [](T x) { return x < 0 ? T(0) : x; };
  if constexpr (std::is_same_v<T, float>) {
    static constexpr std::pair<const char*, Unary<float>> kFunctions[] = {
        {"exp", expf},
        {"log", logf},
        {"sqrt", sqrtf},
        {"erf", erff},
        {"sin", sinf},
        {"cos", cosf},
        {"tan", tanf},
        {"asin", asinf},
        {"acos", acosf},
        {"atan", atanf},
        {"tanh", tanhf},
        {"floor", floorf},
        {"ceil", ceilf},
        {"trunc", truncf},
        {"round", nearbyintf},
        {"sigmoid", [](float x) { return 1 / (1 + expf(-x)); }},
        {"softplus", [](float x) { return x > 20 ? x : log1pf(expf(x)); }}};
    for (const auto& [known, function] : kFunctions) {
      if (name == known) return function;
    }
  }
  return nullptr;
}

// `Out` differs from `T` for a comparison.
template <typename T, typename Out>
void Combine(const Recipe& recipe, std::vector<Out>& out) {
  const Binary<T> function = BinaryFunction<T>(recipe.function);
  const Ref a = recipe.inputs[0];
  const Ref b = recipe.inputs[1];
  Walk left = Walk::Broadcasting(a->shape, recipe.shape);
  Walk right = Walk::Broadcasting(b->shape, recipe.shape);
  for (Out& result : out) {
    result = static_cast<Out>(
        function(Numbers<T>(a)[left.Next()], Numbers<T>(b)[right.Next()]));
  }
}

template <typename T>
void Select(const Recipe& recipe, std::vector<T>& out) {
  const Refs& in = recipe.inputs;
  Walk condition = Walk::Broadcasting(in[0]->shape, recipe.shape);
  Walk yes = Walk::Broadcasting(in[1]->shape, recipe.shape);
  Walk no = Walk::Broadcasting(in[2]->shape, recipe.shape);
  for (T& result : out) {
    const T a = Numbers<T>(in[1])[yes.Next()];
    const T b = Numbers<T>(in[2])[no.Next()];
    result = in[0]->at(condition.Next()) != 0 ? a : b;
  }
}

template <typename T, typename Out>
void Reduce(const Recipe& recipe, std::vector<Out>& out) {
  const Ref x = recipe.inputs[0];
  const std::string& method = recipe.function;
  const bool index = method.starts_with("arg");
  const Binary<T> function =
      BinaryFunction<T>(method.ends_with("max")   ? "maximum"
                        : method.ends_with("min") ? "minimum"
                                                  : "add");
  const Ints strides = Strides(x->shape);
  const int64_t count = x->size() / std::ssize(out);
  Walk kept(recipe.shape, strides);
  Walk reduced(Take(x->shape, recipe.axes), Take(strides, recipe.axes));
  for (Out& result : out) {
    const T* start = Numbers<T>(x).data() + kept.Next();
    T total = start[reduced.Next()];
    int64_t best = 0;
    for (int64_t i = 1; i < count; ++i) {
      const T next = function(total, start[reduced.Next()]);
      if (next != total && !std::isnan(total)) best = i;
      total = next;
    }
    if (method == "mean") total /= static_cast<T>(count);
    result = index ? static_cast<Out>(best) : static_cast<Out>(total);
  }
}

template <typename T>
void Multiply(const Recipe& recipe, std::vector<T>& out) {
  using Sum = std::conditional_t<std::is_same_v<T, float>, double, uint64_t>;
  const Ref a = recipe.inputs[0];
  const Ref b = recipe.inputs[1];
  const int64_t depth = a->shape.back();
  const int64_t columns = recipe.shape.back();
  const bool dense = recipe.op == Op::kDense;
  // With the summed axis as one, these give each result's first two factors.
  Shape rows_of_a = a->shape;
  rows_of_a.back() = 1;
  Walk left = Walk::Broadcasting(rows_of_a, recipe.shape);
  Shape columns_of_b = dense ? Shape{1, columns} : b->shape;
  columns_of_b.end()[-2] = 1;
  Walk right =
      Walk::Broadcasting(dense ? Shape{columns} : columns_of_b, recipe.shape);
  for (T& result : out) {
    const T* row = Numbers<T>(a).data() + left.Next() * depth;
    const int64_t place = right.Next();
    const int64_t column = place % columns;
    const T* other =
        Numbers<T>(b).data() +
        (dense ? column * depth : (place - column) * depth + column);
    Sum sum = 0;
    if (recipe.inputs.size() > 2) sum = Numbers<T>(recipe.inputs[2])[column];
    for (int64_t i = 0; i < depth; ++i) {
      sum += static_cast<Sum>(row[i]) * other[dense ? i : i * columns];
    }
    result = static_cast<T>(sum);
  }
}

// ONNX does not define the cast of a float that is outside the type. Into 64
// bits it stands for "no bound", as at the end of a slice, and stays that.
int64_t Whole(float x, const Recipe& cast) {
  if (!cast.function.empty() && std::abs(x) >= kLargestWhole) {
    Refuse(
        "it computes the whole number %g in floats, which are exact only below "
        "2^24; use smaller numbers",
        x);
  }
  const Type holder = BitsOf(cast.type) < 32 ? Type::kInt32 : cast.type;
  if (cast.type == Type::kInt64 && std::abs(x) >= 0x1p63F) {
    return x > 0 ? std::numeric_limits<int64_t>::max()
                 : std::numeric_limits<int64_t>::min();
  }
  if (!Interval{x, x}.Within(RangeOf(holder)) || x >= 0x1p63F) {
    Refuse("it casts %g to a type that cannot hold it; clip the value first",
           x);
  }
  return static_cast<int64_t>(x);
}

template <typename T>
void Cast(const Recipe& recipe, std::vector<T>& out) {
  const Ref x = recipe.inputs[0];
  if (!recipe.function.empty()) CheckFitsFloat(x, "it");
  for (size_t i = 0; i < out.size(); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out[i] = x->at(i);
    } else {
      out[i] = x->type == Type::kFloat ? Whole(x->at(i), recipe)
                                       : x->values->ints[i];
    }
  }
}

// A uint64 is computed with as an int64, which is the same only for some
// functions once its highest bit is set.
void CheckHighestBits(const Recipe& recipe) {
  if (recipe.op == Op::kCast) return;
  for (const char* same : {"", "add", "subtract", "multiply", "sum", "equal"}) {
    if (recipe.function == same) return;
  }
  for (const Ref input : recipe.inputs) {
    if (input->type == Type::kUint64 &&
        std::ranges::min(input->values->ints) < 0) {
      Refuse("it computes with a uint64 of 2^63 or more; use smaller numbers");
    }
  }
}

template <typename T>
bool Evaluate(const Recipe& recipe, Budget& budget, std::vector<T>& out) {
  const Ref x = recipe.inputs[0];
  const int64_t size = ElementCount(recipe.shape);
  const bool from_floats = x->type == Type::kFloat;
  const auto allocate = [&](int64_t work) {
    budget.SpendWork(work);
    budget.SpendBytes(size * int64_t{sizeof(T)});
    out.resize(size);
  };
  switch (recipe.op) {
    case Op::kTranspose:
    case Op::kSlice:
    case Op::kExpand: {
      allocate(size);
      Walk walk = SourceOf(recipe);
      for (T& result : out) result = Numbers<T>(x)[walk.Next()];
      return true;
    }
    case Op::kConcat:
      allocate(size);
      Concatenate(recipe, out.data());
      return true;
    case Op::kGather:
      allocate(size);
      Gather(recipe, out.data());
      return true;
    case Op::kCast:
      allocate(size);
      Cast(recipe, out);
      return true;
    case Op::kUnary: {
      const Unary<T> function = UnaryFunction<T>(recipe.function);
      if (function == nullptr) return false;
      allocate(size);
      std::ranges::transform(Numbers<T>(x), out.begin(), function);
      return true;
    }
    case Op::kBinary:
      allocate(size);
      from_floats ? Combine<float>(recipe, out) : Combine<int64_t>(recipe, out);
      return true;
    case Op::kSelect:
      allocate(size);
      Select(recipe, out);
      return true;
    case Op::kReduce:
      allocate(x->size());
      from_floats ? Reduce<float>(recipe, out) : Reduce<int64_t>(recipe, out);
      return true;
    case Op::kDense:
    case Op::kMatMul:
      allocate(size * x->shape.back());
      Multiply(recipe, out);
      return true;
    default:
      return false;
  }
}

}  // namespace

std::shared_ptr<const Values> Fold(const Recipe& recipe, Budget& budget) {
  if (recipe.op == Op::kReshape) return recipe.inputs[0]->values;
  CheckHighestBits(recipe);
  auto values = std::make_shared<Values>();
  const bool folded = recipe.type == Type::kFloat
                          ? Evaluate(recipe, budget, values->floats)
                          : Evaluate(recipe, budget, values->ints);
  for (int64_t& number : values->ints) number = Wrapped(number, recipe.type);
  return folded ? values : nullptr;
}

}  // namespace reflexd::onnx_import
