#include "core/onnx/cache/padded_operators.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_split.h"
#include "core/onnx/trace/attention.h"

namespace reflexd::onnx_import {
namespace {

[[noreturn]] void RefuseGrowth(const char* what) {
  Refuse("%s; export the policy without that, or with a cache of fixed length",
         what);
}

// Where a step's entries are in the flattened term, as lengths and strides.
std::vector<std::pair<int64_t, int64_t>> UsedRuns(const StepLengths& lengths,
                                                  const Ints& strides,
                                                  int64_t step) {
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (size_t axis = 0; axis < lengths.size(); ++axis) {
    const int64_t length = lengths[axis][step];
    if (length == 0) return {{0, 0}};
    if (length == 1) continue;
    if (!runs.empty() && runs.back().second == length * strides[axis]) {
      runs.back() = {runs.back().first * length, strides[axis]};
    } else {
      runs.emplace_back(length, strides[axis]);
    }
  }
  return runs;
}

// Whether axis `a` could be broadcast to `b` in some steps and not in others.
bool BroadcastsAtTimes(const Ints& a, const Ints& b) {
  bool broadcasts = false;
  for (size_t step = 0; step < a.size(); ++step) {
    if (a[step] != b[step] && a[step] != 1 && b[step] != 1) return false;
    broadcasts |= a[step] == 1 && b[step] > 1;
  }
  return broadcasts && std::ranges::max(a) > 1;
}

class PaddedLowering {
 public:
  PaddedLowering(Program& program, Padding& padding, const GrowingNode& node)
      : p_(program),
        padding_(padding),
        node_(node),
        op_(node.surveyed.node->op),
        result_(node.outputs[0]) {}

  Refs Run() {
    using Rule = Refs (PaddedLowering::*)();
    static constexpr std::pair<Rule, const char*> kRules[] = {
        {&PaddedLowering::Elementwise,
         "Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos "
         "Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual "
         "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less "
         "LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu "
         "Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
         "Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor "
         "com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu "
         "com.microsoft.QuickGelu"},
        {&PaddedLowering::AsItIs, "CastLike Transpose Trilu"},
        {&PaddedLowering::Normalization,
         "LayerNormalization RMSNormalization SimplifiedLayerNormalization"},
        {&PaddedLowering::Reshape, "Flatten Reshape Squeeze Unsqueeze"},
        {&PaddedLowering::Expand, "Expand"},
        {&PaddedLowering::Tile, "Tile"},
        {&PaddedLowering::Pad, "Pad"},
        {&PaddedLowering::Concat, "Concat"},
        {&PaddedLowering::Slice, "Slice"},
        {&PaddedLowering::Split, "Split"},
        {&PaddedLowering::Gather, "Gather"},
        {&PaddedLowering::MatMul, "MatMul"},
        {&PaddedLowering::Gemm, "Gemm com.microsoft.FusedGemm"},
        {&PaddedLowering::Einsum, "Einsum com.microsoft.FusedMatMul"},
        {&PaddedLowering::Softmax, "Hardmax LogSoftmax Softmax"},
        {&PaddedLowering::Reduce,
         "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
         "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"},
        {&PaddedLowering::CumSum, "CumSum"},
        {&PaddedLowering::Attention, "Attention"}};
    for (const auto& [rule, names] : kRules) {
      for (const absl::string_view name : absl::StrSplit(names, ' ')) {
        if (name == op_) return (this->*rule)();
      }
    }
    RefuseGrowth("it is not supported on what grows with the cache");
  }

 private:
  Refs Terms() const {
    Refs terms;
    for (size_t i = 0; i < node_.input_count; ++i)
      terms.push_back(node_.input(i).term);
    return terms;
  }

  // The node's own lowering, with `first` in place of its first input.
  Refs LowerWith(Ref first) const {
    Refs terms = Terms();
    terms[0] = first;
    return node_.lower(terms);
  }

  // The survey has checked that the lowering knows all of the node's parts.
  NodeReader Reader(Refs terms = {}) const {
    return {*node_.surveyed.node, node_.lower.opset, std::move(terms),
            node_.lower.attributes, nullptr};
  }

  Ref Zeroed(const Padded& x, const Ints& axes) {
    return padding_.Fill(x, axes, p_.Scalar(0, x.term->type));
  }
  Ref Zeroed(const Padded& x) { return Zeroed(x, Iota(x.term->rank())); }

  static Ints AxesFrom(int64_t first, const Padded& x) {
    Ints axes = Iota(x.term->rank());
    axes.erase(axes.begin(), axes.begin() + first);
    return axes;
  }

  static bool VariesOn(const Padded& x, const Ints& axes) {
    return std::ranges::any_of(
        axes, [&](int64_t axis) { return Varies(x.lengths[axis]); });
  }

  Refs AsItIs() { return node_.lower(Terms()); }

  Refs Elementwise() {
    Refs terms;
    for (size_t i = 0; i < node_.input_count; ++i) {
      const Padded x = node_.input(i);
      terms.push_back(x.term ? padding_.Spread(x, result_) : nullptr);
    }
    return node_.lower(terms);
  }

  Refs Normalization() {
    const Padded x = node_.input(0);
    if (VariesOn(x,
                 AxesFrom(Axis(Reader().Int("axis", -1), x.term->rank()), x)))
      RefuseGrowth("it normalizes over the cache's length");
    return Elementwise();
  }

  Refs Reshape() {
    const Padded x = node_.input(0);
    const Shape shape = PaddedShape(result_);
    const Ints before = Strides(x.term->shape);
    const Ints after = Strides(shape);
    for (int64_t step = 0; step < node_.steps; ++step) {
      if (UsedRuns(x.lengths, before, step) != UsedRuns(result_, after, step))
        RefuseGrowth("it merges the cache's length with an axis before it");
    }
    return {p_.Reshape(x.term, shape)};
  }

  Refs Expand() {
    return {p_.Expand(padding_.Spread(node_.input(0), result_),
                      PaddedShape(result_))};
  }

  Refs Tile() {
    const Padded x = node_.input(0);
    Ints repeats = PaddedShape(result_);
    for (int64_t axis = 0; axis < x.term->rank(); ++axis) {
      if (Varies(x.lengths[axis]) && x.lengths[axis] != result_[axis])
        RefuseGrowth("it repeats along the cache's length");
      repeats[axis] /= std::max<int64_t>(1, x.term->shape[axis]);
    }
    return node_.lower({x.term, p_.List(repeats)});
  }

  Refs Pad() {
    const Padded x = node_.input(0);
    NodeReader reader = Reader(Terms());
    const int64_t rank = x.term->rank();
    const Ints pads = reader.ListOrInput("pads", 1).value_or(Ints());
    const Ints axes =
        Axes(reader.ListOrInput("axes", 3).value_or(Iota(rank)), rank);
    for (size_t i = 0; i < pads.size(); ++i) {
      if (pads[i] != 0 && Varies(x.lengths[axes[i % axes.size()]]))
        RefuseGrowth("it pads along the cache's length");
    }
    return AsItIs();
  }

  Refs Concat() {
    std::vector<Padded> parts;
    for (size_t i = 0; i < node_.input_count; ++i) {
      Padded part = node_.input(i);
      if (part.term->size() > 0) parts.push_back(std::move(part));
    }
    if (parts.empty() || std::ranges::any_of(parts, [&](const Padded& part) {
          return part.lengths.size() != result_.size();
        })) {
      RefuseGrowth("its parts do not fit each other");
    }
    const Padded joined =
        padding_.Join(parts, Axis(Reader().Int("axis"), std::ssize(result_)));
    if (joined.lengths != result_)
      RefuseGrowth("its parts do not fit each other");
    return {joined.term};
  }

  Refs Slice() {
    Ref x = node_.input(0).term;
    for (int64_t axis = 0; axis < x->rank(); ++axis) {
      Ints starts;
      Ints strides;
      Ints counts = result_[axis];
      for (int64_t step = 0; step < node_.steps; ++step) {
        const SeenCall& call = node_.surveyed.at(step);
        starts.push_back(call.starts[axis]);
        strides.push_back(call.strides[axis]);
        // An empty result does not show where it was cut.
        if (ElementCount(call.outputs[0].shape) == 0) counts[step] = 0;
      }
      x = padding_.Cut(x, axis, starts, strides, counts);
    }
    return {x};
  }

  Refs Split() {
    const Ref x = node_.input(0).term;
    const int64_t axis = Axis(Reader().Int("axis", 0), x->rank());
    Refs parts;
    Ints starts(node_.steps);
    for (const StepLengths& part : node_.outputs) {
      parts.push_back(
          padding_.Cut(x, axis, starts, Ints(node_.steps, 1), part[axis]));
      std::ranges::transform(starts, part[axis], starts.begin(), std::plus());
    }
    return parts;
  }

  Refs Gather() {
    const Padded x = node_.input(0);
    const Padded given = node_.input(1);
    const int64_t axis = Axis(Reader().Int("axis", 0), x.term->rank());
    Ref indices = Zeroed(given);
    if (!Varies(x.lengths[axis])) return {p_.Gather(x.term, indices, axis)};
    Ints lengths = x.lengths[axis];
    for (int64_t step = 0; step < node_.steps; ++step) {
      // Then only unused places look anything up.
      if (ElementCount(node_.surveyed.at(step).inputs[1].shape) == 0)
        lengths[step] = 1;
    }
    const Ref length = padding_.Number(lengths);
    indices = p_.Cast(indices, Type::kInt64);
    indices = p_.Select(p_.Binary("less", indices, 0.0),
                        p_.Add(indices, length), indices);
    // An index into the unused places fails the row, as any out of range does.
    const Ref outside = p_.Binary("maximum", p_.Binary("less", indices, 0.0),
                                  p_.Binary("less_equal", length, indices));
    const Ref beyond = p_.Reshape(p_.List({x.term->shape[axis]}), {});
    return {p_.Gather(x.term, p_.Select(outside, beyond, indices), axis)};
  }

  // Both factors are zeroed, since zero times infinity would be NaN.
  Refs MatMul() {
    Refs factors;
    for (const int64_t side : {0, 1}) {
      Padded x = node_.input(side);
      x.term = Zeroed(x, {std::max<int64_t>(0, x.term->rank() - 1 - side)});
      const bool both_matrices = node_.input(1 - side).term->rank() > 1;
      factors.push_back(both_matrices ? padding_.Spread(x, result_, 2)
                                      : x.term);
    }
    return node_.lower(factors);
  }

  Refs Gemm() {
    Refs terms = Terms();
    for (const size_t side : {0, 1}) terms[side] = Zeroed(node_.input(side));
    if (terms.size() > 2 && terms[2] != nullptr)
      terms[2] = padding_.Spread(node_.input(2), result_);
    return node_.lower(terms);
  }

  Refs Einsum() {
    Refs factors;
    StepLengths axes;
    for (size_t i = 0; i < node_.input_count; ++i) {
      const Padded x = node_.input(i);
      factors.push_back(Zeroed(x));
      for (const Ints& own : x.lengths) {
        if (std::ranges::any_of(axes, [&](const Ints& other) {
              return BroadcastsAtTimes(own, other) ||
                     BroadcastsAtTimes(other, own);
            })) {
          RefuseGrowth("it may broadcast for only some lengths of the cache");
        }
      }
      axes.insert(axes.end(), x.lengths.begin(), x.lengths.end());
    }
    return node_.lower(factors);
  }

  Refs Softmax() {
    Padded x = node_.input(0);
    const bool flattens = node_.lower.opset < 13;
    const int64_t axis =
        Axis(Reader().Int("axis", flattens ? 1 : -1), x.term->rank());
    const Ints axes = flattens ? AxesFrom(axis, x) : Ints{axis};
    // Unused NaNs and infinities would still reach the gradients.
    for (Ints& by_step : x.lengths) std::ranges::replace(by_step, 0, 1);
    x.term = LowerWith(padding_.Fill(x, axes, p_.Scalar(-INFINITY)))[0];
    return {op_ == "LogSoftmax" ? Zeroed(x, axes) : x.term};
  }

  Ints ReducedAxes(NodeReader& reader, int64_t rank) const {
    if (op_.starts_with("Arg")) return {Axis(reader.Int("axis", 0), rank)};
    const Ints axes =
        Axes(reader.ListOrInput("axes", 1).value_or(Ints()), rank);
    return axes.empty() && reader.Int("noop_with_empty_axes", 0) == 0
               ? Iota(rank)
               : axes;
  }

  Refs Reduce() {
    const Padded x = node_.input(0);
    Refs terms = Terms();
    NodeReader reader = Reader(terms);
    const Ints axes = ReducedAxes(reader, x.term->rank());
    if (!VariesOn(x, axes)) return AsItIs();
    if (op_ == "ReduceMean") {
      Ints counts(node_.steps, 1);
      for (const int64_t axis : axes) {
        std::ranges::transform(counts, x.lengths[axis], counts.begin(),
                               std::multiplies());
      }
      terms[0] = Zeroed(x, axes);
      return {p_.Div(reader.LowerAs(p_, "ReduceSum", terms),
                     padding_.Number(counts))};
    }
    const bool greatest = op_.ends_with("Max") || op_ == "ReduceLogSumExp";
    double neutral = op_ == "ReduceProd" ? 1 : 0;
    if (greatest || op_.ends_with("Min")) {
      if (x.term->type != Type::kFloat ||
          reader.Int("select_last_index", 0) != 0)
        RefuseGrowth("it takes the extreme of integers, or the last of equals");
      neutral = greatest ? -INFINITY : INFINITY;
    }
    return LowerWith(padding_.Fill(x, axes, p_.Scalar(neutral, x.term->type)));
  }

  Refs CumSum() { return LowerWith(Zeroed(node_.input(0))); }

  // The keys or the values as [batch, heads, tokens, size], after their past.
  Padded Attended(NodeReader& reader, size_t index, size_t past_index) {
    const Padded given = node_.input(index);
    Padded x = {Heads(p_, given.term, reader.Int("kv_num_heads", 0))};
    for (const int64_t length : x.term->shape)
      x.lengths.emplace_back(node_.steps, length);
    x.lengths[2] = given.lengths.end()[-2];
    const Ref past = reader.OptionalInput(past_index);
    if (past == nullptr || past->size() == 0) return x;
    return padding_.Join({node_.input(past_index), x}, 2);
  }

  Refs Attention() {
    constexpr size_t kMask = 3;
    constexpr size_t kPastKeys = 4;
    constexpr size_t kRealKeys = 6;
    NodeReader reader = Reader(Terms());
    for (size_t i = 0; i < node_.input_count; ++i) {
      StepLengths others = node_.input(i).lengths;
      if (i == kMask && !others.empty()) others.pop_back();
      const int64_t tokens = std::ssize(others) - (i == kMask ? 1 : 2);
      if (tokens >= 0) others.erase(others.begin() + tokens);
      if (std::ranges::any_of(others, Varies))
        RefuseGrowth("the cache grows on an axis that is not its tokens");
    }
    if (reader.OptionalInput(kRealKeys) != nullptr)
      RefuseGrowth("nonpad_kv_seqlen is only for a cache of fixed length");
    const Padded keys = Attended(reader, 1, kPastKeys);
    const Padded values = Attended(reader, 2, kPastKeys + 1);
    if (const Ref mask = reader.OptionalInput(kMask)) {
      const StepLengths own = node_.input(kMask).lengths;
      const StepLengths scores = {node_.input(0).lengths.end()[-2],
                                  keys.lengths[2]};
      for (int64_t i = 1; i <= std::min<int64_t>(2, mask->rank()); ++i) {
        if (mask->shape.end()[-i] != 1 && own.end()[-i] != scores.end()[-i])
          RefuseGrowth("its mask lacks an entry for some queries or keys");
      }
    }
    const Ref cached = reader.OptionalInput(kPastKeys)
                           ? padding_.Number(node_.input(kPastKeys).lengths[2])
                           : p_.List({0});
    Refs outputs = {AttendTo(p_, reader,
                             {.keys = keys.term,
                              .values = Zeroed(values),
                              .cached = cached,
                              .used = padding_.Number(keys.lengths[2])})};
    outputs.insert(outputs.end(), reader.further_outputs.begin(),
                   reader.further_outputs.end());
    return outputs;
  }

  Program& p_;
  Padding& padding_;
  const GrowingNode& node_;
  const std::string& op_;
  const StepLengths& result_;  // Of the first output.
};

}  // namespace

Refs LowerPadded(Program& program, Padding& padding, const GrowingNode& node) {
  Refs outputs = PaddedLowering(program, padding, node).Run();
  if (!std::ranges::equal(outputs, node.outputs, {}, &Term::shape, PaddedShape))
    RefuseGrowth("its shape follows the cache's length in an unknown way");
  return outputs;
}

}  // namespace reflexd::onnx_import
