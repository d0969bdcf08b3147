#include "core/learn/sac_update.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/base/status.h"
#include "core/layers/sample.h"

namespace reflexd::learn::sac {
namespace {

constexpr float kLogRootOfTwoPi = 0.9189385332F;

double MeanOf(absl::Span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) /
         static_cast<double>(values.size());
}

// Each critic's value for one row of what QValues returns.
absl::Span<float> ValuesOfRow(Tensor& values, int64_t row) {
  const size_t critics = values.values.size() / values.shape[1];
  return absl::MakeSpan(values.values).subspan(row * critics, critics);
}

}  // namespace

void Temperature::Step(double gradient, double learning_rate) {
  const OptimizerSettings adam;
  ++steps;
  mean = std::lerp(gradient, mean, adam.beta1);
  square = std::lerp(gradient * gradient, square, adam.beta2);
  log_value -=
      learning_rate * mean / (1 - std::pow(adam.beta1, steps)) /
      (std::sqrt(square / (1 - std::pow(adam.beta2, steps))) + adam.epsilon);
  // An entropy that cannot be reached must not drive it without end.
  log_value = std::clamp(log_value, -16.0, 4.0);
}

absl::Status Networks::Act(const Tensor& features,
                           absl::Span<const float> noise) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> outputs,
                   actor_.pass().Forward({.inputs = {&features, 1}}));
  const std::vector<float>& means = outputs[0].values;
  const std::vector<float>& logs = outputs[1].values;
  if (FindNonFinite(means) || FindNonFinite(logs))
    return Diverged("the policy's action is not finite");
  const int64_t size = actions_.size();
  drawn_.resize(means.size());
  sampled_actions_.resize(means.size());
  log_probabilities_.assign(features.shape[1], 0);
  for (int64_t i = 0; i < size; ++i) {
    const ActionAxis& axis = actions_.axes[i];
    const float constant = kLogRootOfTwoPi + std::log(std::abs(axis.gain));
    for (int64_t row = 0; row < features.shape[1]; ++row) {
      const int64_t at = row * size + i;
      const float log_stddev =
          std::clamp(logs[at], Sample::kLeastLogStddev, Sample::kMostLogStddev);
      const float deviation = noise[at] * std::exp(log_stddev);
      float sampled = means[at] + deviation;
      float surprise = noise[at] * noise[at] / 2 + log_stddev + constant;
      if (actions_.squashed) {
        // The logarithm of tanh's slope, in a form that cannot overflow.
        const float distance = std::abs(sampled);
        const float small = std::exp(-2 * distance);
        surprise +=
            2 * (std::numbers::ln2_v<float> - distance - std::log(1 + small));
        sampled = std::copysign((1 - small) / (1 + small), sampled);
      }
      if (axis.gain != 0) log_probabilities_[row] -= surprise;

      const float* seen = &features.values[row * features.shape[2]];
      const float action = axis.gain * sampled + axis.shift;
      const float low = actions_.Normalized(axis.low, i, seen);
      const float high = actions_.Normalized(axis.high, i, seen);
      sampled_actions_[at] = std::clamp(action, low, high);
      const float clipped = action < low ? -1 : action > high ? 1 : 0;
      drawn_[at] = {means[at], deviation, sampled, clipped,
                    log_stddev == logs[at]};
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Networks::QValues(const Tensor& features,
                                         absl::Span<const float> actions,
                                         const CriticUnits& units,
                                         bool by_targets) {
  const int64_t rows = features.shape[1];
  const int64_t width = features.shape[2];
  const int64_t size = actions_.size();
  critic_input_.shape = {1, rows, width + size};
  critic_input_.values.resize(rows * (width + size));
  for (int64_t row = 0; row < rows; ++row) {
    const absl::Span<const float> seen(&features.values[row * width], width);
    float* const to = &critic_input_.values[row * (width + size)];
    if (units.normalizer == nullptr) {
      std::ranges::copy(seen, to);
    } else {
      units.normalizer->Apply(seen, to);
    }
    // A person may go far beyond what the policy can do.
    for (int64_t i = 0; i < size; ++i) {
      to[width + i] =
          std::clamp(actions[row * size + i], -RunningNormalizer::kClip,
                     RunningNormalizer::kClip);
    }
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs,
                   critics_.pass().Forward({.inputs = {&critic_input_, 1},
                                            .by_targets = by_targets}));
  return std::move(outputs[0]);
}

absl::Status Networks::UpdateCritics(const ReplayBatch& batch,
                                     absl::Span<const float> noise,
                                     const CriticUnits& units,
                                     double learning_rate) {
  RETURN_IF_ERROR(Act(batch.successors, noise));
  ASSIGN_OR_RETURN(Tensor later,
                   QValues(batch.successors, sampled_actions_, units,
                           /*by_targets=*/true));
  ASSIGN_OR_RETURN(Tensor values,
                   QValues(batch.observations, batch.actions, units,
                           /*by_targets=*/false));
  const double alpha = std::exp(temperature_.log_value) * units.per_temperature;
  const int64_t rows = std::ssize(batch.rewards);
  const double share = 1 / static_cast<double>(rows);
  double loss = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const double target =
        batch.rewards[row] * units.per_reward +
        batch.discounts[row] * (std::ranges::min(ValuesOfRow(later, row)) -
                                alpha * log_probabilities_[row]);
    for (float& value : ValuesOfRow(values, row)) {
      const double error = value - target;
      loss += error * error * share / 2;
      value = static_cast<float>(error * share);
    }
  }
  figures_.critic_loss = loss;
  if (!(loss < 1e30)) return Diverged("the critics' values have no limit");
  RETURN_IF_ERROR(
      critics_.pass().Backward({&values, 1}, Backprop::Toward::kWeights));
  return critics_.Step(learning_rate, 0).status();
}

std::vector<Tensor> Networks::ActorGradients(const ReplayBatch& batch,
                                             const Tensor& critic_gradients,
                                             double alpha,
                                             const ActorStep& step) const {
  const int64_t rows = std::ssize(batch.rewards);
  const int64_t anchored = step.anchor == 0               ? 0
                           : step.anchors_only_shown_rows ? batch.shown
                                                          : rows;
  const int64_t size = actions_.size();
  const int64_t width = critic_gradients.shape[2];
  const auto pull_at = [&](int64_t row, int64_t i) {
    return critic_gradients.values[(row + 1) * width - size + i];
  };
  const auto heat = static_cast<float>(alpha / static_cast<double>(rows));
  std::vector<Tensor> gradients(2, Tensor::Filled({1, rows, size}, 0));
  for (int64_t i = 0; i < size; ++i) {
    const ActionAxis& axis = actions_.axes[i];
    if (axis.gain == 0) continue;
    double squares = 0;
    for (int64_t row = 0; anchored > 0 && row < rows; ++row)
      squares += double{pull_at(row, i)} * pull_at(row, i);
    const auto stiffness = static_cast<float>(
        step.anchor * std::sqrt(squares / static_cast<double>(rows)));
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t at = row * size + i;
      const Drawn& drawn = drawn_[at];
      const auto slope_at = [&](float sampled) {
        return axis.gain * (actions_.squashed ? 1 - sampled * sampled : 1);
      };
      const float pull = pull_at(row, i) * slope_at(drawn.sampled);
      const float spread = actions_.squashed ? 2 * heat * drawn.sampled : 0;
      // A clipped action has no gradient, and would stay beyond its bound for
      // good. So its mean follows the critics back inward.
      const bool outward = drawn.clipped * pull_at(row, i) < 0;
      float& of_mean = gradients[0].values[at];
      of_mean = spread + (outward ? 0 : pull);
      if (drawn.stddev_is_free) {
        gradients[1].values[at] =
            (spread + (drawn.clipped == 0 ? pull : 0)) * drawn.deviation - heat;
      }
      if (row >= anchored) continue;
      const float plain =
          actions_.squashed ? std::tanh(drawn.mean) : drawn.mean;
      const float away =
          std::clamp(axis.gain * plain + axis.shift, -1.0F, 1.0F) -
          std::clamp(batch.actions[at], -1.0F, 1.0F);
      of_mean += stiffness * away * slope_at(plain);
    }
  }
  return gradients;
}

absl::Status Networks::UpdateActor(const ReplayBatch& batch,
                                   absl::Span<const float> noise,
                                   const CriticUnits& units,
                                   const ActorStep& step) {
  RETURN_IF_ERROR(Act(batch.observations, noise));
  ASSIGN_OR_RETURN(Tensor values, QValues(batch.observations, sampled_actions_,
                                          units, /*by_targets=*/false));
  const double alpha = std::exp(temperature_.log_value) * units.per_temperature;
  const int64_t rows = std::ssize(batch.rewards);
  const float share = 1 / static_cast<float>(rows);
  figures_.entropy = -MeanOf(log_probabilities_);
  figures_.policy_loss = -alpha * figures_.entropy;
  for (int64_t row = 0; row < rows; ++row) {
    const absl::Span<float> all = ValuesOfRow(values, row);
    float& least = *std::ranges::min_element(all);
    figures_.policy_loss -= least * share;
    std::ranges::fill(all, 0);
    least = -share;
  }
  RETURN_IF_ERROR(
      critics_.pass().Backward({&values, 1}, Backprop::Toward::kInputs));
  ASSIGN_OR_RETURN(const std::vector<Tensor> pulls,
                   critics_.pass().InputGradients());
  RETURN_IF_ERROR(
      actor_.pass().Backward(ActorGradients(batch, pulls[0], alpha, step)));
  ASSIGN_OR_RETURN(figures_.gradient_norm, actor_.Step(step.learning_rate, 0));
  temperature_.Step(figures_.entropy - step.target_entropy,
                    step.temperature_rate);
  return absl::OkStatus();
}

absl::StatusOr<double> Networks::Entropy(const ReplayBatch& batch,
                                         absl::Span<const float> noise) {
  RETURN_IF_ERROR(Act(batch.observations, noise));
  figures_.entropy = -MeanOf(log_probabilities_);
  if (std::abs(figures_.entropy) < 1e12) return figures_.entropy;
  return Diverged("the policy's actions have no limit");
}

absl::Status Networks::Save(NumberWriter& writer) const {
  for (const double number : {temperature_.log_value, temperature_.mean,
                              temperature_.square, temperature_.steps})
    writer.Real(number);
  RETURN_IF_ERROR(actor_.Save(writer, /*with_weights=*/false));
  RETURN_IF_ERROR(critics_.Save(writer, /*with_weights=*/true));
  const Backprop::Flat flat = critics_.pass().flat();
  return flat.engine.Read(flat.targets, writer.Floats(flat.size));
}

absl::Status Networks::Restore(NumberReader& reader) {
  for (double* number : {&temperature_.log_value, &temperature_.mean,
                         &temperature_.square, &temperature_.steps})
    *number = reader.Real();
  RETURN_IF_ERROR(actor_.Restore(reader, /*with_weights=*/false));
  RETURN_IF_ERROR(critics_.Restore(reader, /*with_weights=*/true));
  const Backprop::Flat flat = critics_.pass().flat();
  const absl::Span<const float> targets = reader.Floats(flat.size);
  RETURN_IF_ERROR(reader.status());
  return flat.engine.Write(targets, flat.targets);
}

}  // namespace reflexd::learn::sac
