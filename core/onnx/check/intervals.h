#pragma once

#include <unordered_map>

#include "core/onnx/terms/term.h"

namespace reflexd::onnx_import {

// Bounds on the values of terms, for any inputs.
class Intervals {
 public:
  explicit Intervals(Budget& budget) : budget_(budget) {}

  // Of a constant, or of a term that was set. Otherwise its type's range.
  Interval Of(Ref term);
  void Set(Ref term, const Interval& interval) { known_[term] = interval; }

  // What the term's operation can make of its inputs' intervals, before an
  // integer type wraps it. Unbounded where it may divide by zero. The interval
  // of a sum also holds its partial sums.
  Interval Infer(Ref term);

 private:
  Interval OfWeightedSum(Ref layer);

  Budget& budget_;
  std::unordered_map<Ref, Interval> known_;
};

Interval Intersection(const Interval& a, const Interval& b);

}  // namespace reflexd::onnx_import
