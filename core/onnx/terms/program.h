#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// Constants up to this size are told apart by value, and not by identity.
inline constexpr int64_t kSmallConstant = 8;

// How a program's loops are being traced.
struct LoopTracing {
  Ref turn = nullptr;  // While a body is traced once for all of its turns.
  // Whether a loop has a result that unrolling might have made a constant.
  bool hide_constants = false;
  bool unroll = false;  // Whether to unroll every loop that is short enough.
};

// Makes and owns terms. Each method checks its operands and infers the shape.
// What has only constant inputs becomes a constant, what changes nothing is its
// input, and the same recipe gives the same term. Axes are never negative.
// Integer terms mean what they mean in ONNX. KeepWholeNumbersExact later makes
// the layers, which compute in floats, agree with that.
class Program {
 public:
  // With `has_doubles`, a float may be the rounded form of a wider one.
  explicit Program(Budget& budget, bool has_doubles = false)
      : budget_(budget), has_doubles_(has_doubles) {}

  Budget& budget() { return budget_; }
  LoopTracing& loops() { return loops_; }
  // The `origin` of the terms that follow.
  void set_origin(std::string origin) { origin_ = std::move(origin); }
  const std::string& origin() const { return origin_; }

  // For a recipe whose shapes are known to agree.
  Ref Make(Recipe recipe);

  Ref Constant(Type type, Shape shape, std::shared_ptr<const Values> values);
  Ref Scalar(double value, Type type = Type::kFloat);
  Ref List(Ints values);
  // Constants whose values are a function of the flat index.
  Ref Floats(const Shape& shape, const std::function<float(int64_t)>& value);
  Ref Integers(const Shape& shape, const std::function<int64_t(int64_t)>& value,
               Type type = Type::kInt64);

  // The number of the turn in a new loop.
  Ref Turn(int64_t turns);
  // Standard noise, unlike any that was drawn before or in another turn.
  Ref Random(const std::string& op, Distribution distribution, Shape shape);

  // What a constant was computed from, or null if the file gave it. Equal small
  // constants are one term, so it may be among its own recipe's inputs.
  const Recipe* FoldedFrom(Ref constant) const {
    const auto found = folded_.find(constant);
    return found == folded_.end() ? nullptr : found->second;
  }

  // Converts as ONNX does: it truncates, wraps, or compares with zero.
  Ref Cast(Ref x, Type type);
  // For whole numbers on their way to or from a function of floats. Refuses a
  // constant that a float would round.
  Ref CastExactly(Ref x, Type type);
  Ref Reshape(Ref x, Shape shape);
  Ref Transpose(Ref x, const Ints& axes);
  Ref SwapLastAxes(Ref x);
  Ref Slice(Ref x, int64_t axis, int64_t start, int64_t count,
            int64_t step = 1);
  Ref Concat(const Refs& parts, int64_t axis);
  // Broadcasts both ways, as ONNX does.
  Ref Expand(Ref x, const Shape& shape);
  // A negative count crops.
  Ref Pad(Ref x, Ints before, Ints after, Ref value);
  Ref Gather(Ref x, Ref indices, int64_t axis);

  Ref Unary(const std::string& function, Ref x, float alpha = 0);
  Ref Binary(const std::string& function, Ref a, Ref b);
  Ref Binary(const std::string& function, Ref a, double b);
  template <typename B>
  Ref Add(Ref a, B b) {
    return Binary("add", a, b);
  }
  template <typename B>
  Ref Sub(Ref a, B b) {
    return Binary("subtract", a, b);
  }
  template <typename B>
  Ref Mul(Ref a, B b) {
    return Binary("multiply", a, b);
  }
  template <typename B>
  Ref Div(Ref a, B b) {
    return Binary("divide", a, b);
  }
  Ref Not(Ref x) { return Sub(Scalar(1, Type::kBool), x); }
  Ref Select(Ref condition, Ref a, Ref b);

  Ref Reduce(const std::string& method, Ref x, Ints axes);
  Ref Softmax(const std::string& function, Ref x, int64_t axis);
  // `weights` [out, in] and `bias` [out], which may be null, are constants.
  Ref Dense(Ref x, Ref weights, Ref bias = nullptr);
  // NumPy's.
  Ref MatMul(Ref a, Ref b);

 private:
  Term& NewTerm(Recipe recipe);
  // Completes a kDense or a kMatMul, whose type is that of its first input.
  Ref SumProducts(Recipe recipe);
  Ref GatherKnown(Ref x, Ref indices, int64_t axis);
  Ref KnownPower(Ref x, float exponent);

  Budget& budget_;
  bool has_doubles_;
  std::string origin_;
  int64_t draws_ = 0;
  int64_t loop_count_ = 0;
  LoopTracing loops_;
  std::deque<Term> terms_;
  std::map<Recipe, Ref> made_;
  std::map<Ref, const Recipe*> folded_;  // The recipes are keys of `made_`.
};

}  // namespace reflexd::onnx_import
