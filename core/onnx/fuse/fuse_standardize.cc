// Finds a trainer's normalizer, and the epsilon that it adds.

#include <algorithm>
#include <cmath>

#include "core/onnx/fuse/fuse.h"

namespace reflexd::onnx_import {
namespace {

// The operands that a constant was computed from by `function`, whatever
// reshaped it afterwards. Empty if it was not.
Refs FoldedOperands(const Program& p, Ref constant, const char* function) {
  const Recipe* recipe = p.FoldedFrom(constant);
  for (int depth = 0; recipe != nullptr && depth < 8; ++depth) {
    if (recipe->op != Op::kReshape && recipe->op != Op::kExpand) {
      return recipe->function == function ? recipe->inputs : Refs();
    }
    recipe = p.FoldedFrom(recipe->inputs[0]);
  }
  return {};
}

// The positive number that fills a constant, or 0.
float PositiveFill(Program& p, Ref constant) {
  if (constant->type != Type::kFloat || !AllFinite(p, constant)) return 0;
  const std::vector<float>& values = constant->values->floats;
  return std::ranges::count(values, values[0]) == std::ssize(values)
             ? std::max(values[0], 0.0F)
             : 0;
}

// If `constant` is `function` of another and a positive number, replaces it by
// the other and returns the number. Otherwise returns 0.
float TakeNumber(Program& p, Ref& constant, const char* function) {
  const Refs operands = FoldedOperands(p, constant, function);
  if (operands.empty()) return 0;
  const float first = PositiveFill(p, operands[0]);
  const float second = PositiveFill(p, operands[1]);
  // Of two numbers, the smaller is the epsilon.
  const bool is_first = operands[0]->size() == 1 && first > 0 &&
                        (operands[1]->size() > 1 || first < second);
  const float number = is_first ? first : second;
  if (number > 0) constant = operands[is_first ? 1 : 0];
  return number;
}

// A divisor as max(sqrt(variance + of_variance) + of_stddev, floor), of which
// any part may be missing.
struct SpelledDivisor {
  Ref statistic;  // The root, or whatever stands in its place.
  float of_stddev = 0;
  float of_variance = 0;
  Ref floor = nullptr;

  SpelledDivisor(Program& p, Ref divisor) : statistic(divisor) {
    TakeNumber(p, statistic, "minimum");  // The far side of a clip.
    if (const float least = TakeNumber(p, statistic, "maximum"); least > 0) {
      floor = p.Scalar(least);
    } else if (const Refs both = FoldedOperands(p, statistic, "maximum");
               !both.empty()) {
      statistic = both[0];
      floor = both[1];
    }
    of_stddev = TakeNumber(p, statistic, "add");
    const Refs root = FoldedOperands(p, statistic, "sqrt");
    if (root.empty()) return;
    Ref variance = root[0];
    of_variance = TakeNumber(p, variance, "add");
    if (const float least = TakeNumber(p, variance, "maximum");
        least > 0 && of_variance == 0 && floor == nullptr) {
      floor = p.Scalar(std::sqrt(least) + of_stddev);
    }
  }

  // The last three inputs of a kStandardize, or none without an epsilon.
  Refs Inputs(Program& p, const Shape& shape, const Ints& axes) const {
    Ref floors = floor;
    if (floors != nullptr && floors->size() > 1)
      floors = Along(p, floors, shape, axes);
    if (floors != nullptr && (!AllFinite(p, floors) ||
                              std::ranges::min(floors->values->floats) <= 0)) {
      floors = nullptr;
    }
    if (floors == nullptr && of_stddev == 0 && of_variance == 0) return {};
    return {p.Scalar(of_stddev), p.Scalar(of_variance),
            floors != nullptr ? floors : p.Scalar(0)};
  }
};

// `constant` and the nearest of those that it was computed from. The search
// ends at a root or the like, since a variance may be a difference too.
Refs FoldedSources(const Program& p, Ref constant) {
  constexpr size_t kMaxSources = 32;
  Refs sources = {constant};
  for (size_t i = 0; i < sources.size(); ++i) {
    const Recipe* recipe = p.FoldedFrom(sources[i]);
    if (recipe == nullptr ||
        (recipe->op == Op::kUnary && recipe->function != "abs" &&
         recipe->function != "negate")) {
      continue;
    }
    for (const Ref input : recipe->inputs) {
      if (input->type == Type::kFloat && sources.size() < kMaxSources &&
          std::ranges::count(sources, input) == 0) {
        sources.push_back(input);
      }
    }
  }
  return sources;
}

// Whether the file computes `scale` from max - min, and `offset` is one of
// those ends or is computed from both, as their middle is.
bool ScalesByRange(Program& p, Ref offset, Ref scale) {
  const Refs of_offset = FoldedSources(p, offset);
  const auto is_offset = [&](Ref end) {
    p.budget().SpendWork(end->size());
    return std::ranges::equal(
        end->values->floats, offset->values->floats,
        [](float a, float b) { return std::abs(a) == std::abs(b); });
  };
  const auto leads_to_offset = [&](Ref end) {
    return std::ranges::any_of(FoldedSources(p, end), [&](Ref source) {
      return source->size() >= offset->size() &&
             std::ranges::count(of_offset, source) > 0;
    });
  };
  return std::ranges::any_of(FoldedSources(p, scale), [&](Ref source) {
    const Refs ends = FoldedOperands(p, source, "subtract");
    return !ends.empty() && (std::ranges::any_of(ends, is_offset) ||
                             std::ranges::all_of(ends, leads_to_offset));
  });
}

// What `scale` is the reciprocal of, if the file computes it so.
Ref ReciprocalOf(const Program& p, Ref scale) {
  const Refs operands = FoldedOperands(p, scale, "divide");
  return !operands.empty() && IsNumber(operands[0], 1) ? operands[1] : nullptr;
}

Ref MakeStandardize(Program& p, Ref centered, Ref scale, bool divides) {
  if (centered->op != Op::kBinary || !scale->constant()) return nullptr;
  const bool adds = centered->function == "add";
  const bool swapped = adds && centered->inputs[0]->constant();
  const Ref x = centered->inputs[swapped ? 1 : 0];
  const Ref offset = centered->inputs[swapped ? 0 : 1];
  const Ints axes = CoveredAxes(offset, x);
  if ((!adds && centered->function != "subtract") || x->learned ||
      x->random != nullptr || x->turn != nullptr || axes.empty() ||
      CoveredAxes(scale, x) != axes) {
    return nullptr;
  }
  if (ScalesByRange(p, offset, scale)) return nullptr;
  Refs epsilon;
  if (const Ref divisor = divides ? scale : ReciprocalOf(p, scale)) {
    epsilon = SpelledDivisor(p, divisor).Inputs(p, x->shape, axes);
  }
  Ref mean = Along(p, offset, x->shape, axes);
  Ref precision = Along(p, scale, x->shape, axes);
  if (mean == nullptr || precision == nullptr) return nullptr;
  if (adds) mean = p.Unary("negate", mean);
  if (divides) precision = p.Div(p.Scalar(1), precision);
  // The layer reads a precision of 0 as 1.
  if (!AllFinite(p, mean) || !AllFinite(p, precision) ||
      p.Reduce("min", precision, {0})->at(0) <= 0) {
    return nullptr;
  }
  Refs inputs = {x, mean, precision};
  inputs.insert(inputs.end(), epsilon.begin(), epsilon.end());
  return p.Make({Op::kStandardize, x->type, x->shape, inputs, "", axes});
}

}  // namespace

Ints CoveredAxes(Ref constant, Ref x) {
  if (!constant->constant() || constant->rank() == 0) return {};
  Ints axes;
  for (int64_t axis = x->rank() - 1; axis >= 0; --axis) {
    axes.insert(axes.begin(), axis);
    if (Product(x->shape, axis, x->rank()) == constant->size()) return axes;
  }
  return {};
}

// (x - mean) / std or (x - mean) * precision, before any layer with weights.
Ref FuseStandardize(Rewriter& rewriter, Ref term) {
  if (term->function == "divide") {
    return MakeStandardize(rewriter.p, term->inputs[0], term->inputs[1], true);
  }
  return EitherOrder(term, "multiply", [&](Ref centered, Ref scale) {
    return MakeStandardize(rewriter.p, centered, scale, false);
  });
}

}  // namespace reflexd::onnx_import
