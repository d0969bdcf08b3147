#include "core/train/gradients.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/train/function_gradients.h"

namespace reflexd::train {
namespace {

using ops::BufferId;
using ops::Term;
using Kind = ops::Buffer::Kind;

// Whether each buffer depends on one of `wanted`, at this step or an earlier.
std::vector<bool> Dependents(const ops::Program& program,
                             std::vector<BufferId> pending) {
  std::vector<std::vector<BufferId>> feeds(program.buffers.size());
  for (const ops::Op& op : program.ops) {
    for (const BufferId input : op.inputs) {
      feeds[input].insert(feeds[input].end(), op.outputs.begin(),
                          op.outputs.end());
    }
  }
  for (const ops::Carry& state : program.states)
    feeds[state.next].push_back(state.current);
  std::vector<bool> depends(feeds.size());
  while (!pending.empty()) {
    const BufferId id = pending.back();
    pending.pop_back();
    if (depends[id]) continue;
    depends[id] = true;
    pending.insert(pending.end(), feeds[id].begin(), feeds[id].end());
  }
  return depends;
}

// Walks a program backward, with one rule for each primitive.
class Differentiator {
 public:
  Differentiator(ops::Program& program, const std::vector<BufferId>& wanted)
      : program_(program),
        emitter_(program),
        needed_(Dependents(program, wanted)),
        gradients_(program.buffers.size()) {}

  Backward Run(const std::vector<BufferId>& wanted) {
    const std::vector<ops::Op> forward = program_.ops;
    Backward backward;
    for (const BufferId output : program_.outputs) {
      const Term seed = emitter_.NewBuffer(Kind::kInput, {SizeOf(output)});
      backward.seeds.push_back(seed.buffer);
      Contribute(output, seed);
    }
    std::vector<BufferId> carried;
    for (const ops::Carry& state : program_.states) {
      if (!needed_[state.next]) continue;
      const Term later = emitter_.NewBuffer(Kind::kValue, {SizeOf(state.next)});
      backward.carries.push_back({later.buffer});
      carried.push_back(state.current);
      Contribute(state.next, later);
    }
    for (auto op = forward.rbegin(); op != forward.rend(); ++op) Visit(*op);
    emitter_.set_node(nullptr);
    for (size_t i = 0; i < carried.size(); ++i) {
      backward.carries[i].next = GradientOf(carried[i]).buffer;
    }
    for (const BufferId id : wanted)
      backward.gradients.push_back(GradientOf(id).buffer);
    return backward;
  }

 private:
  int64_t SizeOf(BufferId id) const { return program_.buffers[id].size; }
  bool IsShared(BufferId id) const { return program_.buffers[id].shared(); }

  // All that has been contributed so far, flat.
  Term GradientOf(BufferId id) {
    if (!gradients_[id]) {
      gradients_[id] = IsShared(id)
                           ? emitter_.NewBuffer(Kind::kTotal, {SizeOf(id)})
                           : Batched(Expand(emitter_.Scalar(0), {SizeOf(id)}));
    }
    return *gradients_[id];
  }

  // A shared buffer may be given several lines, each of its own size.
  void Contribute(BufferId id, const Term& gradient) {
    if (!needed_[id]) return;
    const int64_t size = SizeOf(id);
    if (IsShared(id)) {
      return emitter_.EmitInto(ops::SumRows{gradient.size() / size, size},
                               {gradient}, {GradientOf(id)});
    }
    const Term flat = Reshape(gradient, {size});
    gradients_[id] = gradients_[id] ? *gradients_[id] + flat : flat;
  }

  // These address the op that is being visited.
  bool Wants(size_t input) const {
    return input < op_->inputs.size() && needed_[op_->inputs[input]];
  }
  void Give(size_t input, const Term& gradient) {
    Contribute(op_->inputs[input], gradient);
  }
  Term X(size_t input, Shape shape) {
    return emitter_.View(op_->inputs[input], std::move(shape));
  }
  Term X(size_t input) { return X(input, {SizeOf(op_->inputs[input])}); }
  Term Y(size_t output, Shape shape) {
    return emitter_.View(op_->outputs[output], std::move(shape));
  }
  Term Y(size_t output) { return Y(output, {SizeOf(op_->outputs[output])}); }
  Term Dy(Shape shape) {
    return Reshape(GradientOf(op_->outputs[0]), std::move(shape));
  }
  Term Total(size_t input) { return GradientOf(op_->inputs[input]); }
  Term Like(const Term& x) { return emitter_.NewBuffer(Kind::kValue, x.shape); }

  void Visit(const ops::Op& op) {
    if (std::ranges::none_of(op.outputs, [&](BufferId id) {
          return gradients_[id].has_value();
        })) {
      return;
    }
    op_ = &op;
    emitter_.set_node(op.node);
    std::visit([&](const auto& primitive) { Rule(primitive); }, op.primitive);
  }

  // A program that is lowered for gradients holds no other primitive that has
  // an input.
  template <typename P>
  void Rule(const P& /*op*/) {}

  void Rule(const ops::Map& op) {
    std::vector<Term> x;
    for (size_t i = 0; i < op.strides.size(); ++i) {
      Shape shape = op.extents;
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (op.strides[i][axis] == 0) shape[axis] = 1;
      }
      x.push_back(X(i, shape));
    }
    for (size_t i = 0; i < x.size(); ++i) {
      if (!Wants(i)) continue;
      const auto gradient =
          FunctionGradient(op.f, i, x, Y(0, op.extents), Dy(op.extents));
      if (!gradient) continue;
      Shape shape = x[i].shape;
      // The sum over the rows can take in the first axis.
      if (IsShared(x[i].buffer)) shape[0] = op.extents[0];
      Give(i, SumTo(*gradient, shape));
    }
  }

  void Rule(const ops::Rearrange& op) {
    for (size_t i = 0; i < op.pieces.size(); ++i) {
      if (!Wants(i)) continue;
      const auto& [extents, from, to] = op.pieces[i];
      ops::Rearrange back{{{extents, to, from}}};
      if (ElementCount(extents) < X(i).size()) back.fill = 0;
      Give(i, emitter_.Emit(back, {Dy(Y(0).shape)}, X(i).shape));
    }
  }

  void Rule(const ops::Reduce& op) {
    using enum ops::Reduce::Method;
    if (op.method >= kArgMax) return;
    const Term x = X(0, {op.outer, op.length, op.inner});
    const Term dy = Dy({op.outer, 1, op.inner});
    if (op.method <= kMean) {
      const double share =
          op.method == kSum ? 1 : 1 / static_cast<double>(op.length);
      return Give(0, Expand(dy * share, x.shape));
    }
    Tensor places = Tensor::Filled({op.length, 1}, 0);
    std::iota(places.values.begin(), places.values.end(), 0.0F);
    const Term won =
        ops::Apply(Function::kEqual,
                   {emitter_.Constant(std::move(places)),
                    ReduceAxis(op.method == kMax ? kArgMax : kArgMin, x, 1)});
    Give(0, Select(won, dy, emitter_.Scalar(0)));
  }

  // The gradient before the activation that was fused into the op.
  Term BeforeActivation(Nonlinearity f, const Shape& shape) {
    const Term y = Y(0, shape);
    return *FunctionGradient(f, 0, {y}, y, Dy(shape));
  }

  void Rule(const ops::Dense& op) {
    const Term dy = BeforeActivation(op.f, {op.lines, op.width});
    if (Wants(0)) Give(0, Multiply(dy, X(1, {op.width, op.depth})));
    if (Wants(1))
      emitter_.EmitInto(ops::DenseWeightGradient{op}, {X(0), dy}, {Total(1)});
    if (Wants(2)) Give(2, dy);
  }

  void Rule(const ops::Convolution& op) {
    const Term dy = BeforeActivation(op.f, Y(0).shape);
    if (Wants(0))
      Give(0, emitter_.Emit(ops::ConvolutionInputGradient{op}, {dy, X(1)},
                            X(0).shape));
    if (Wants(1))
      emitter_.EmitInto(ops::ConvolutionWeightGradient{op}, {X(0), dy},
                        {Total(1)});
    if (Wants(2)) Give(2, dy);
  }

  void Rule(const ops::MatMul& op) {
    const auto [count, m, k, n, flip_a, flip_b] = op;
    const Term a = X(0, {count, flip_a ? k : m, flip_a ? m : k});
    const Term b = X(1, {count, flip_b ? n : k, flip_b ? k : n});
    const Term dy = Dy({count, m, n});
    if (Wants(0))
      Give(0, flip_a ? Multiply(b, dy, flip_b, true)
                     : Multiply(dy, b, false, !flip_b));
    if (Wants(1))
      Give(1, flip_b ? Multiply(dy, a, true, flip_a)
                     : Multiply(a, dy, !flip_a, false));
  }

  void Rule(const ops::Softmax& op) {
    const Term y = Y(0, {op.lines, op.width});
    const Term dy = Dy(y.shape);
    const Term mean = ReduceAxis(ops::Reduce::Method::kSum, dy * y, 1);
    Give(0, ops::Apply(Function::kStandardize, {dy, mean, y}));
  }

  void Rule(const ops::LayerNorm& op) {
    const Term dy = Dy(X(0).shape);
    std::vector<Term> results = {Like(dy)};
    if (Wants(1)) results.push_back(Like(dy));
    emitter_.EmitInto(ops::LayerNormGradient{op}, {X(0), X(1), dy}, results);
    Give(0, results[0]);
    if (Wants(1)) Give(1, results[1]);
    if (Wants(2)) Give(2, dy);
  }

  void Rule(const ops::BatchNorm& op) {
    const Term dx = Like(X(0));
    emitter_.EmitInto(ops::BatchNormGradient{op},
                      {X(0), X(1), Y(1), Y(2), Dy(dx.shape)},
                      {dx, Total(1), Total(2)});
    Give(0, dx);
  }

  void Rule(const ops::Pool& op) {
    if (!gradients_[op_->outputs[0]]) return;  // Only the indices were used.
    std::vector<Term> inputs = {Dy(Y(0).shape)};
    if (op.method == ops::Pool::Method::kMax) inputs.push_back(Y(1));
    Give(0, emitter_.Emit(ops::PoolGradient{op}, inputs, X(0).shape));
  }

  void Rule(const ops::Lookup& op) {
    if (!Wants(0)) return;
    const std::vector<Term> inputs = {X(1), Dy(Y(0).shape)};
    if (IsShared(op_->inputs[0])) {
      return emitter_.EmitInto(ops::LookupGradient{op}, inputs, {Total(0)});
    }
    Give(0, emitter_.Emit(ops::LookupGradient{op}, inputs, X(0).shape));
  }

  void Rule(const ops::Gates& op) {
    std::vector<Term> inputs = {X(0), X(1), X(2)};
    for (const BufferId output : op_->outputs)
      inputs.push_back(GradientOf(output));
    std::vector<Term> results = {Like(X(0)), Like(X(2))};
    if (op.kind != ops::Gates::Kind::kLstm) results.push_back(Like(X(1)));
    emitter_.EmitInto(ops::GatesGradient{op}, inputs, results);
    Give(0, results[0]);
    Give(1, results[results.size() > 2 ? 2 : 0]);
    Give(2, results[1]);
  }

  ops::Program& program_;
  ops::Emitter emitter_;
  // Both for each buffer of the forward pass.
  const std::vector<bool> needed_;
  std::vector<std::optional<Term>> gradients_;
  const ops::Op* op_ = nullptr;
};

}  // namespace

Backward AppendBackward(ops::Program& program,
                        const std::vector<BufferId>& wanted) {
  return Differentiator(program, wanted).Run(wanted);
}

}  // namespace reflexd::train
