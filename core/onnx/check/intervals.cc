#include "core/onnx/check/intervals.h"

#include <algorithm>
#include <cmath>

#include "core/graph/element_type.h"

namespace reflexd::onnx_import {
namespace {

constexpr Interval kUnbounded = {-INFINITY, INFINITY};
// Floats are rounded, and intervals are not.
constexpr double kRoundingMargin = 1.001;

Interval Around(std::initializer_list<double> numbers) {
  if (std::ranges::any_of(numbers, [](double x) { return std::isnan(x); })) {
    return kUnbounded;
  }
  return {std::min(numbers), std::max(numbers)};
}

Interval Hull(const Interval& a, const Interval& b) {
  return Around({a.lowest, a.highest, b.lowest, b.highest});
}

double LargestSize(const Interval& x) { return std::max(-x.lowest, x.highest); }

Interval UpToSize(double size) { return Around({-size, size}); }

Interval OfUnary(const std::string& function, const Interval& x) {
  if (function == "negate") return {-x.highest, -x.lowest};
  if (function == "abs") return {0, LargestSize(x)};
  if (function == "relu") return {0, std::max(x.highest, 0.0)};
  if (function == "sign") return {x.lowest < 0 ? -1.0 : 0.0, 1};
  if (function == "tanh" || function == "sigmoid") return {-1, 1};
  for (const char* rounding : {"trunc", "floor", "ceil", "round"}) {
    if (function == rounding)
      return {std::floor(x.lowest), std::ceil(x.highest)};
  }
  return kUnbounded;
}

// Of the operations that round as a float, or are exact.
Interval OfArithmetic(const std::string& function, const Interval& a,
                      const Interval& b) {
  if (function == "add") {
    return Around({a.lowest + b.lowest, a.highest + b.highest});
  }
  if (function == "subtract") {
    return Around({a.lowest - b.highest, a.highest - b.lowest});
  }
  if (function == "multiply") {
    return Around({a.lowest * b.lowest, a.lowest * b.highest,
                   a.highest * b.lowest, a.highest * b.highest});
  }
  if (function == "minimum") {
    return {std::min(a.lowest, b.lowest), std::min(a.highest, b.highest)};
  }
  if (function == "maximum") {
    return {std::max(a.lowest, b.lowest), std::max(a.highest, b.highest)};
  }
  return kUnbounded;
}

// Of whole numbers.
Interval OfDivision(const std::string& function, const Interval& a,
                    const Interval& b) {
  if (b.lowest <= 0 && b.highest >= 0) return kUnbounded;
  if (function == "divide") {
    return Around(
        {std::trunc(a.lowest / b.lowest), std::trunc(a.lowest / b.highest),
         std::trunc(a.highest / b.lowest), std::trunc(a.highest / b.highest)});
  }
  const Interval& signs = function == "fmod" ? a : b;
  const double most = LargestSize(b) - 1;
  return {signs.lowest < 0 ? -most : 0, signs.highest > 0 ? most : 0};
}

}  // namespace

Interval Intersection(const Interval& a, const Interval& b) {
  return {std::max(a.lowest, b.lowest), std::min(a.highest, b.highest)};
}

Interval Intervals::Of(Ref term) {
  if (const auto found = known_.find(term); found != known_.end()) {
    return found->second;
  }
  const int64_t size = term->size();
  if (!term->constant() || size == 0) return RangeOf(term->type);
  budget_.SpendWork(size);
  Interval all = Around({term->at(0)});
  for (int64_t i = 1; i < size; ++i) {
    all = Around({all.lowest, all.highest, term->at(i)});
  }
  return known_[term] = all;
}

Interval Intervals::OfWeightedSum(Ref layer) {
  const double input = LargestSize(Of(layer->inputs[0]));
  if (!std::isfinite(input)) return kUnbounded;
  const Ref weights = layer->inputs[1];
  const int64_t depth = weights->size() / weights->shape[0];
  budget_.SpendWork(weights->size());
  double gain = 0;
  for (int64_t row = 0; row < weights->shape[0]; ++row) {
    double sum = 0;
    for (int64_t i = 0; i < depth; ++i) {
      sum += std::abs(weights->at(row * depth + i));
    }
    gain = std::max(gain, sum);
  }
  const double bias =
      layer->inputs.size() > 2 ? LargestSize(Of(layer->inputs[2])) : 0;
  return UpToSize((input * gain + bias) * kRoundingMargin);
}

Interval Intervals::Infer(Ref term) {
  const auto of = [&](size_t input) { return Of(term->inputs[input]); };
  const std::string& function = term->function;
  const bool whole = term->type != Type::kFloat;
  switch (term->op) {
    case Op::kCast:
    case Op::kCarry:
    case Op::kReshape:
    case Op::kTranspose:
    case Op::kSlice:
    case Op::kExpand:
    case Op::kGather:
      return of(0);
    case Op::kConcat:
    case Op::kPad:
    case Op::kSelect: {
      Interval all = Of(term->inputs.back());
      const size_t first = term->op == Op::kSelect ? 1 : 0;
      for (size_t i = first; i < term->inputs.size(); ++i) {
        all = Hull(all, of(i));
      }
      return all;
    }
    case Op::kUnary:
      return OfUnary(function, of(0));
    case Op::kBinary:
      if (whole && (function == "divide" || function == "fmod" ||
                    function == "remainder")) {
        return OfDivision(function, of(0), of(1));
      }
      return OfArithmetic(function, of(0), of(1));
    case Op::kBound:
      return OfArithmetic("minimum", OfArithmetic("maximum", of(0), of(1)),
                          of(2));
    case Op::kSample:
      if (!whole) return kUnbounded;
      return {0, static_cast<double>(std::ranges::max(term->axes) - 1)};
    case Op::kTurn:
      return {0, static_cast<double>(TurnsOf(term) - 1)};
    case Op::kCarried:
    case Op::kLoopResult:
      // What a loop hands on is checked on its way into the kLoop.
      if (!whole) return kUnbounded;
      return Intersection(RangeOf(term->type), UpToSize(kLargestWhole));
    case Op::kPool:
      return function == "max" ? of(0) : kUnbounded;
    case Op::kReduce: {
      if (function == "max" || function == "min") return of(0);
      if (!whole) return kUnbounded;
      const double count = static_cast<double>(
          ElementCount(Take(term->inputs[0]->shape, term->axes)));
      if (function != "sum") return {0, count - 1};
      return Hull(of(0), OfArithmetic("multiply", of(0), {count, count}));
    }
    case Op::kDense:
    case Op::kConvolution:
      return OfWeightedSum(term);
    case Op::kMatMul:
      return UpToSize(LargestSize(of(0)) * LargestSize(of(1)) *
                      static_cast<double>(term->inputs[0]->shape.back()) *
                      kRoundingMargin);
    default:
      return kUnbounded;
  }
}

}  // namespace reflexd::onnx_import
