#include "core/train/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/status.h"

namespace reflexd {
namespace {

// The gradients that are squared at once, for their norm.
constexpr int64_t kOptimizerChunk = int64_t{1} << 18;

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
  RETURN_IF_ERROR(optimizer->Allocate());
  return optimizer;
}

int64_t Optimizer::BytesFor(int64_t size) {
  return int64_t{sizeof(float)} * (2 * size + std::min(size, kOptimizerChunk));
}

absl::Status Optimizer::Allocate() {
  Engine& engine = flat_.engine;
  const int moments = settings_.kind != OptimizerSettings::Kind::kSgd ? 2
                      : settings_.momentum > 0                        ? 1
                                                                      : 0;
  for (int i = 0; i < moments; ++i) {
    ASSIGN_OR_RETURN(moments_.emplace_back(), engine.Allocate(flat_.size));
  }
  ASSIGN_OR_RETURN(squares_,
                   engine.Allocate(std::min(flat_.size, kOptimizerChunk)));
  ASSIGN_OR_RETURN(sums_, engine.Allocate(kArenaAlignment));
  return absl::OkStatus();
}

absl::Status Optimizer::SumSquares() {
  Engine& engine = flat_.engine;
  RETURN_IF_ERROR(engine.Zero(sums_, kArenaAlignment));
  const ops::Argument squares{squares_, kArenaAlignment};
  const ops::Argument sums{sums_, kArenaAlignment, true};
  for (int64_t first = 0; first < flat_.size; first += kOptimizerChunk) {
    const int64_t rows =
        std::min(kOptimizerChunk, flat_.size - first) / kArenaAlignment;
    const ops::Argument chunk{flat_.gradients + first, kArenaAlignment};
    RETURN_IF_ERROR(engine.Run(square_, {rows, {chunk, chunk}, {squares}}));
    RETURN_IF_ERROR(engine.Run(sum_, {rows, {squares}, {sums}}));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Optimizer::GradientNorm() {
  RETURN_IF_ERROR(flat_.engine.Repeat({this}, 0, [&] { return SumSquares(); }));
  float sums[kArenaAlignment];
  RETURN_IF_ERROR(flat_.engine.Read(sums_, absl::MakeSpan(sums)));
  return std::sqrt(std::accumulate(sums, sums + kArenaAlignment, 0.0));
}

absl::Status Optimizer::Update(int64_t count, double learning_rate,
                               double scale) {
  using enum OptimizerSettings::Kind;
  const auto narrow = [](double x) { return static_cast<float>(x); };
  const auto unbiased = [&](double beta) {
    return 1 - std::pow(beta, static_cast<double>(count));
  };
  WeightUpdate update{.size = flat_.size,
                      .weights = flat_.weights,
                      .gradients = flat_.gradients,
                      .means = moments_.empty() ? nullptr : moments_[0],
                      .scale = narrow(scale)};
  if (settings_.kind == kAdamW) {
    update.kept = narrow(1 - learning_rate * settings_.weight_decay);
  } else {
    update.decay = narrow(settings_.weight_decay);
  }
  if (settings_.kind == kSgd) {
    update.mean_decay = narrow(settings_.momentum);
    update.rate = narrow(-learning_rate);
  } else {
    update.squares = moments_[1];
    update.mean_decay = narrow(settings_.beta1);
    update.mean_gain = narrow(1 - settings_.beta1);
    update.square_decay = narrow(settings_.beta2);
    update.square_gain = narrow(1 - settings_.beta2);
    update.correction = narrow(1 / std::sqrt(unbiased(settings_.beta2)));
    update.epsilon = narrow(settings_.epsilon);
    update.rate = narrow(-learning_rate / unbiased(settings_.beta1));
  }
  return flat_.engine.Update(update);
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
