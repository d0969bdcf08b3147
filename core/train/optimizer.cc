#include "core/train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/status.h"
#include "core/ops/terms.h"
#include "core/plan/arena.h"

namespace reflexd {
namespace {

// The weights in one pass through the ops.
constexpr int64_t kOptimizerChunk = int64_t{1} << 18;
constexpr int64_t kMostTemporaries = 10;

// What changes from update to update.
enum Scalar { kScale, kRate, kCorrection, kKept, kScalarCount };

}  // namespace

absl::Status OptimizerSettings::Check() const {
  for (const auto& [name, value] :
       {std::pair{"momentum", momentum}, {"beta1", beta1}, {"beta2", beta2}}) {
    if (value >= 0 && value < 1) continue;
    return Invalid("%s must be at least 0 and below 1, not %g", name, value);
  }
  if (!(weight_decay >= 0 && weight_decay <= 1e30)) {
    return Invalid("the weight decay must be 0 or more, not %g", weight_decay);
  }
  if (!(epsilon >= 1e-30 && epsilon <= 1e30)) {
    return Invalid("epsilon must be above 0, not %g", epsilon);
  }
  if (momentum > 0 && kind != Kind::kSgd) {
    return Invalid("only SGD takes a momentum; Adam has beta1");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Optimizer>> Optimizer::Create(
    const Backprop::Flat& flat, const OptimizerSettings& settings) {
  RETURN_IF_ERROR(settings.Check());
  std::unique_ptr<Optimizer> optimizer(new Optimizer(flat, settings));
  optimizer->Define();
  RETURN_IF_ERROR(optimizer->Allocate());
  return optimizer;
}

int64_t Optimizer::BytesFor(int64_t size) {
  return int64_t{sizeof(float)} *
         (2 * size + kMostTemporaries * std::min(size, kOptimizerChunk));
}

void Optimizer::Define() {
  using enum OptimizerSettings::Kind;
  using ops::Term;
  ops::Emitter emitter(program_);
  const auto resident = [&] {
    return emitter.NewBuffer(ops::Buffer::Kind::kInput, {kArenaAlignment});
  };
  const auto multiply_add = [](const Term& a, const Term& b, const Term& c) {
    return ops::Apply(Function::kMultiplyAdd, {a, b, c});
  };
  // Returns decay times a new moment, plus `addend`.
  const auto moment = [&](double decay, const Term& addend) {
    const Term before = resident();
    Term after = multiply_add(before, ops::Scalar(before, decay), addend);
    program_.states.push_back({before.buffer, after.buffer});
    return after;
  };
  std::vector<Term> scalars;
  for (int i = 0; i < kScalarCount; ++i) {
    scalars.push_back(
        emitter.NewBuffer(ops::Buffer::Kind::kNormalizers, {}, i));
  }
  scalars_ = scalars[0].buffer;

  Term g = resident();
  gradient_ = g.buffer;
  const Term squares = emitter.NewBuffer(ops::Buffer::Kind::kTotal, g.shape);
  squares_ = squares.buffer;
  emitter.EmitInto(ops::SumRows{1, kArenaAlignment}, {g * g}, {squares});
  norm_ops_ = program_.ops.size();

  const Term weights = resident();
  Term w = weights;
  g = g * scalars[kScale];
  if (settings_.weight_decay > 0 && settings_.kind == kAdamW) {
    w = w * scalars[kKept];
  } else if (settings_.weight_decay > 0) {
    g = multiply_add(w, ops::Scalar(w, settings_.weight_decay), g);
  }
  if (settings_.kind != kSgd) {
    const Term mean = moment(settings_.beta1, g * (1 - settings_.beta1));
    const Term square =
        moment(settings_.beta2,
               ops::Apply(Function::kStandardize,
                          {g, ops::Scalar(g, 0), g * (1 - settings_.beta2)}));
    g = mean / multiply_add(ops::Apply(Function::kSqrt, {square}),
                            scalars[kCorrection],
                            ops::Scalar(g, settings_.epsilon));
  } else if (settings_.momentum > 0) {
    g = moment(settings_.momentum, g);
  }
  program_.states.push_back(
      {weights.buffer, multiply_add(g, scalars[kRate], w).buffer});
}

absl::Status Optimizer::Allocate() {
  Engine& engine = flat_.engine;
  addresses_.resize(program_.buffers.size());
  addresses_[gradient_] = flat_.gradients;
  addresses_[program_.states.back().current] = flat_.weights;
  for (size_t i = 0; i + 1 < program_.states.size(); ++i) {
    ASSIGN_OR_RETURN(moments_.emplace_back(), engine.Allocate(flat_.size));
    addresses_[program_.states[i].current] = moments_.back();
  }

  std::vector<train::Stage> stages;
  for (const ops::Op& op : program_.ops) stages.push_back({.ops = {&op}});
  // As a last stage, the results outlast the ops.
  stages.push_back({.carries = program_.states});
  std::vector<const train::Stage*> order;
  for (const train::Stage& stage : stages) order.push_back(&stage);
  const int64_t rows = std::min(flat_.size, kOptimizerChunk) / kArenaAlignment;
  ASSIGN_OR_RETURN(
      float* arena,
      engine.Allocate(rows * train::PlaceBuffers(program_, order, {})));
  ASSIGN_OR_RETURN(float* scalars, engine.Allocate(kScalarCount));
  for (size_t id = 0; id < addresses_.size(); ++id) {
    const ops::Buffer& buffer = program_.buffers[id];
    if (buffer.kind == ops::Buffer::Kind::kValue) {
      addresses_[id] = arena + buffer.offset * rows;
    } else if (buffer.kind == ops::Buffer::Kind::kNormalizers) {
      addresses_[id] = scalars + buffer.offset;
    } else if (buffer.shared()) {
      ASSIGN_OR_RETURN(addresses_[id], engine.Allocate(buffer.size));
      if (buffer.data == nullptr) continue;
      RETURN_IF_ERROR(engine.Write(buffer.data->values, addresses_[id]));
    }
  }
  return absl::OkStatus();
}

absl::Status Optimizer::Run(absl::Span<const ops::Op> ops,
                            absl::Span<const ops::Carry> results) {
  for (int64_t first = 0; first < flat_.size; first += kOptimizerChunk) {
    const int64_t count = std::min(kOptimizerChunk, flat_.size - first);
    const auto argument = [&](ops::BufferId id) {
      const ops::Buffer& buffer = program_.buffers[id];
      const bool resident = buffer.kind == ops::Buffer::Kind::kInput;
      return ops::Argument{addresses_[id] + (resident ? first : 0), buffer.size,
                           buffer.shared()};
    };
    for (const ops::Op& op : ops) {
      ops::Argument inputs[3];
      std::ranges::transform(op.inputs, inputs, argument);
      RETURN_IF_ERROR(
          flat_.engine.Run(op.primitive, {count / kArenaAlignment,
                                          {inputs, op.inputs.size()},
                                          {argument(op.outputs[0])}}));
    }
    for (const ops::Carry& result : results) {
      RETURN_IF_ERROR(flat_.engine.Copy(argument(result.next).data, count,
                                        argument(result.current).data));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Optimizer::GradientNorm() {
  RETURN_IF_ERROR(flat_.engine.Zero(addresses_[squares_], kArenaAlignment));
  RETURN_IF_ERROR(Run(absl::MakeConstSpan(program_.ops).first(norm_ops_), {}));
  float sums[kArenaAlignment];
  RETURN_IF_ERROR(
      flat_.engine.Read(addresses_[squares_], absl::MakeSpan(sums)));
  return std::sqrt(std::accumulate(sums, sums + kArenaAlignment, 0.0));
}

absl::Status Optimizer::Update(int64_t count, double learning_rate,
                               double scale) {
  const auto unbiased = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(count));
  };
  const bool adam = settings_.kind != OptimizerSettings::Kind::kSgd;
  float scalars[kScalarCount];
  scalars[kScale] = static_cast<float>(scale);
  scalars[kRate] = static_cast<float>(-learning_rate /
                                      (adam ? unbiased(settings_.beta1) : 1));
  scalars[kCorrection] =
      static_cast<float>(1 / std::sqrt(unbiased(settings_.beta2)));
  scalars[kKept] =
      static_cast<float>(1 - learning_rate * settings_.weight_decay);
  RETURN_IF_ERROR(flat_.engine.Write(scalars, addresses_[scalars_]));
  return Run(absl::MakeConstSpan(program_.ops).subspan(norm_ops_),
             program_.states);
}

absl::Status Optimizer::ReadState(absl::Span<float> state) const {
  for (size_t i = 0; i < moments_.size(); ++i) {
    RETURN_IF_ERROR(flat_.engine.Read(
        moments_[i], state.subspan(i * flat_.size, flat_.size)));
  }
  return absl::OkStatus();
}

absl::Status Optimizer::WriteState(absl::Span<const float> state) {
  for (size_t i = 0; i < moments_.size(); ++i) {
    RETURN_IF_ERROR(flat_.engine.Write(
        state.subspan(i * flat_.size, flat_.size), moments_[i]));
  }
  return absl::OkStatus();
}

}  // namespace reflexd
