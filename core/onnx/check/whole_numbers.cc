#include "core/onnx/check/whole_numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "core/graph/element_type.h"
#include "core/onnx/check/intervals.h"

namespace reflexd::onnx_import {
namespace {

constexpr Interval kFitsFloat = {-kLargestWhole, kLargestWhole};
// A float result within this was not rounded. One of 2^24 may be 2^24 + 1.
constexpr Interval kNotRounded = {1 - kLargestWhole, kLargestWhole - 1};
// Any base but -1, 0 and 1 is past the limit with an exponent of so many bits.
constexpr int kExponentBits = 5;

// Whether a constant beyond the limit acts as any other beyond it would.
bool OnlyCompares(Ref term) {
  return std::ranges::any_of(
      std::array{"less", "less_equal", "equal", "minimum", "maximum"},
      [&](const char* name) { return term->is(Op::kBinary, name); });
}

// Such a cast needs no check of its own. A float beyond the limit stays beyond
// it on the same side, which is all that a clip or a comparison needs.
bool TruncatesFloat(Ref term) {
  return term->op == Op::kCast && term->inputs[0]->is(Op::kUnary, "trunc") &&
         (term->type == Type::kInt32 || term->type == Type::kInt64);
}

// Whether each value of the result is one of an input's.
bool OnlyMoves(Ref term) {
  using enum Op;
  const Op op = term->op;
  return op == kReshape || op == kTranspose || op == kSlice || op == kConcat ||
         op == kExpand || op == kGather || op == kSelect ||
         term->is(kBinary, "minimum") || term->is(kBinary, "maximum");
}

class WholeNumberRewriter {
 public:
  explicit WholeNumberRewriter(Program& program)
      : p_(program), intervals_(program.budget()) {}

  Refs Run(Refs outputs) {
    for (const Ref term : Reachable(outputs)) {
      if (term->constant()) continue;
      p_.set_origin(term->origin);
      rewritten_[term] = term->op == Op::kInput ? Admitted(term) : Exact(term);
    }
    for (Ref& output : outputs) {
      if (output->constant()) CheckFitsFloat(output, "an output");
      if (!output->constant()) output = WithinLimit(rewritten_.at(output));
    }
    return outputs;
  }

 private:
  // Whether it is right for an input that is only known to be beyond the limit.
  // As an index, such an input fails the row by itself.
  bool Tolerates(Ref reader) {
    if (OnlyMoves(reader)) return true;
    if (reader->is(Op::kCast, "")) return reader->type == Type::kFloat;
    return OnlyCompares(reader) &&
           std::ranges::any_of(reader->inputs, [&](Ref x) {
             return intervals_.Of(x->constant() ? x : rewritten_.at(x))
                 .Within(kNotRounded);
           });
  }

  Ref WithinLimit(Ref x) {
    if (!unchecked_.contains(x)) return x;
    return WithInterval(Checked(x, kNotRounded),
                        Intersection(intervals_.Of(x), kNotRounded));
  }

  Ref Operand(Ref x, Ref reader) {
    if (!x->constant()) {
      return Tolerates(reader) ? rewritten_.at(x)
                               : WithinLimit(rewritten_.at(x));
    }
    if (x->type == Type::kFloat || intervals_.Of(x).Within(kNotRounded)) {
      return x;
    }
    p_.budget().SpendWork(x->size());
    if (!OnlyCompares(reader)) {
      CheckFitsFloat(x, reader->origin);
      return x;
    }
    // Rounding to the nearest float could make it equal to the limit.
    return p_.Integers(x->shape, [&](int64_t i) {
      return static_cast<int64_t>(
          IsBeyondFloat(x, i) ? std::copysign(2 * kLargestWhole, x->at(i))
                              : x->at(i));
    });
  }

  Ref WithInterval(Ref term, const Interval& interval) {
    intervals_.Set(term, interval);
    return term;
  }

  Ref Checked(Ref x, const Interval& allowed) {
    return p_.Make({.op = Op::kRangeCheck,
                    .type = x->type,
                    .shape = x->shape,
                    .inputs = {x},
                    .numbers = {static_cast<int64_t>(allowed.lowest),
                                static_cast<int64_t>(allowed.highest)}});
  }

  Ref AsFloat(Ref x) { return p_.Cast(x, Type::kFloat); }
  Ref Relabelled(Ref x, Type type) {
    return x->type == type ? x : p_.Make({Op::kCast, type, x->shape, {x}});
  }

  // A port checks requests against its own type, and these have one.
  Ref Admitted(Ref input) {
    using enum Type;
    const Type type = input->type;
    if (type == kFloat) return input;
    const Interval range = Intersection(RangeOf(type), kFitsFloat);
    const bool has_port = type == kBool || BitsOf(type) >= 8;
    return WithInterval(has_port ? input : Checked(input, range), range);
  }

  Ref Exact(Ref old) {
    Recipe recipe = *old;
    for (Ref& input : recipe.inputs) input = Operand(input, old);
    Ref term = recipe.inputs == old->inputs ? old : p_.Make(std::move(recipe));
    const Type type = term->type;
    if (type == Type::kBool) return term;
    Interval range = intervals_.Infer(term);
    if (type == Type::kFloat) return WithInterval(term, range);
    if (TruncatesFloat(term) || OnlyMoves(term)) {
      if (!range.Within(kFitsFloat)) unchecked_.insert(term);
      return WithInterval(term, range);
    }

    if (term->is(Op::kBinary, "divide")) {
      term = p_.Unary("trunc", AsFloat(term));
    } else if (term->is(Op::kBinary, "power")) {
      term = Power(AsFloat(term->inputs[0]), AsFloat(term->inputs[1]));
    } else if (!range.Within(kFitsFloat)) {
      term = WithPartialSumsChecked(term);
    }
    // A wide type would wrap to a number that is beyond the limit.
    const bool wraps = RangeOf(type).Within(kFitsFloat);
    const auto held = [&](const Interval& limit) {
      return wraps ? limit : Intersection(limit, RangeOf(type));
    };
    if (!range.Within(held(kFitsFloat))) {
      term = Checked(term, held(kNotRounded));
      range = held(kNotRounded);
    }
    if (!range.Within(RangeOf(type))) {
      range = RangeOf(type);
      term = WrappedInto(AsFloat(term), range);
    }
    return WithInterval(Relabelled(term, type), range);
  }

  Ref WrappedInto(Ref x, const Interval& range) {
    const double count = range.highest - range.lowest + 1;
    x = p_.Binary("remainder", x, count);
    if (range.lowest == 0) return x;
    return p_.Select(p_.Binary("less_equal", x, range.highest), x,
                     p_.Sub(x, count));
  }

  // By squaring, since a device's own power function need not be exact.
  Ref Power(Ref base, Ref exponent) {
    constexpr double kEven = (1 << kExponentBits) - 2;
    const Ref size = p_.Unary("abs", exponent);
    Ref bits =
        p_.Binary("minimum", size, p_.Add(p_.Binary("fmod", size, 2.0), kEven));
    Ref power = p_.Scalar(1);
    for (int bit = 0; bit < kExponentBits; ++bit) {
      power = p_.Mul(
          power, p_.Select(p_.Binary("fmod", bits, 2.0), base, p_.Scalar(1)));
      base = p_.Mul(base, base);
      bits = p_.Unary("floor", p_.Mul(bits, 0.5));
    }
    return p_.Select(p_.Binary("less", exponent, 0.0),
                     p_.Unary("trunc", p_.Div(p_.Scalar(1), power)), power);
  }

  // The same sum with every part made positive, or null if it is no sum.
  Ref SumOfSizes(Ref sum) {
    const bool adds = sum->op == Op::kDense || sum->op == Op::kMatMul ||
                      sum->op == Op::kConvolution ||
                      sum->is(Op::kReduce, "sum");
    // Fusion may have split a product in two.
    const bool passes =
        sum->op == Op::kReshape || sum->op == Op::kTranspose ||
        (sum->is(Op::kBinary, "add") && sum->inputs[0]->op == Op::kDense &&
         sum->inputs[1]->op == Op::kDense);
    if (!adds && !passes) return nullptr;
    Recipe recipe = *sum;
    recipe.type = Type::kFloat;
    for (Ref& input : recipe.inputs) {
      input = adds ? p_.Unary("abs", AsFloat(input)) : SumOfSizes(input);
      if (input == nullptr) return nullptr;
    }
    return p_.Make(std::move(recipe));
  }

  // A long sum can pass the limit, be rounded, and come back within it.
  Ref WithPartialSumsChecked(Ref term) {
    const bool product = term->op == Op::kCast && !term->function.empty();
    if (!product && (term->op != Op::kReduce ||
                     intervals_.Of(term->inputs[0]).lowest >= 0)) {
      return term;
    }
    const Ref sizes = SumOfSizes(product ? term->inputs[0] : term);
    if (sizes == nullptr) return term;
    return p_.Add(term, p_.Mul(Checked(sizes, kNotRounded), 0.0));
  }

  Program& p_;
  Intervals intervals_;
  std::unordered_map<Ref, Ref> rewritten_;
  // Rewritten integers that may be beyond the limit, and then are not exact.
  std::unordered_set<Ref> unchecked_;
};

}  // namespace

Refs KeepWholeNumbersExact(Program& program, const Refs& outputs) {
  return WholeNumberRewriter(program).Run(outputs);
}

}  // namespace reflexd::onnx_import
