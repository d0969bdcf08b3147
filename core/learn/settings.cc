#include "core/learn/settings.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::learn {
namespace {

template <typename T>
absl::Status CheckWithin(const char* flag, std::optional<T> value, double least,
                         double most) {
  if (!value) return absl::OkStatus();
  const auto number = static_cast<double>(*value);
  if (number >= least && number <= most) return absl::OkStatus();
  return Invalid("%s must be from %.10g to %.10g, not %.10g", flag, least, most,
                 number);
}

absl::Status CheckPerElement(const char* flag, absl::Span<const float> values,
                             const Port& port, int64_t size) {
  if (values.size() > 1 && std::ssize(values) != size) {
    return Invalid(
        "%s has %d values, but the action %s has %d; give one for all, or one "
        "for each",
        flag, values.size(), Quote(port.name), size);
  }
  if (std::ranges::all_of(values, [](float x) { return std::abs(x) <= 1e18; }))
    return absl::OkStatus();
  return Invalid("%s must be finite, and within +-1e18", flag);
}

absl::Status CheckActionSettings(const Settings& s, const Graph& policy) {
  if (s.action_port >= policy.outputs().size())
    return Invalid("the model has no output number %d", s.action_port);
  const Port& port = policy.outputs()[s.action_port];
  const int64_t size = policy.size(port.value);
  RETURN_IF_ERROR(CheckPerElement("--action-min", s.action_min, port, size));
  RETURN_IF_ERROR(CheckPerElement("--action-max", s.action_max, port, size));
  RETURN_IF_ERROR(CheckPerElement("--residual", s.residual, port, size));
  if (std::ranges::any_of(s.residual, [](float x) { return x < 0; }))
    return Invalid("--residual must be 0 or more");
  if (s.action_min.empty() != s.action_max.empty())
    return Invalid("give both --action-min and --action-max");
  const std::optional<Bounds> bounds = GivenBounds(s, size);
  if (bounds && s.discrete) {
    return Invalid(
        "a discrete action has no bounds; leave out --discrete, or "
        "--action-min and --action-max");
  }
  for (int64_t i = 0; bounds && i < size; ++i) {
    if (bounds->low[i] < bounds->high[i]) continue;
    return Invalid(
        "--action-min must be below --action-max, but element %d has %g and %g",
        i, bounds->low[i], bounds->high[i]);
  }
  return absl::OkStatus();
}

}  // namespace

bool Bounds::IsFinite() const {
  return !FindNonFinite(low) && !FindNonFinite(high);
}

absl::Status CheckSettings(const Settings& s, const Graph& policy) {
  for (const absl::Status& status : {
           CheckWithin("--steps", std::optional(s.total_steps), 1, 1e15),
           CheckWithin("--gamma", s.gamma, 0, 1),
           CheckWithin("--learning-rate", s.learning_rate, 0, 1e30),
           CheckWithin("--noise", s.noise, 1e-8, 1e8),
           CheckWithin("--batch-size", s.batch_size, 1, 1 << 24),
           CheckWithin("--steps-per-round", s.steps_per_round, 1, 1 << 26),
           CheckWithin("--epochs", s.epochs, 1, 1000),
           CheckWithin("--gae-lambda", s.gae_lambda, 0, 1),
           CheckWithin("--clip-range", s.clip_range, 1e-4, 10),
           CheckWithin("--entropy-weight", s.entropy_weight, 0, 100),
           CheckWithin("--updates-per-step", s.updates_per_step, 1e-6, 1000),
           CheckWithin("--buffer-steps", s.buffer_steps, 1, 1e10),
       }) {
    RETURN_IF_ERROR(status);
  }
  return CheckActionSettings(s, policy);
}

std::optional<Bounds> GivenBounds(const Settings& settings, int64_t size) {
  if (settings.action_min.empty()) return std::nullopt;
  Bounds bounds{settings.action_min, settings.action_max};
  bounds.low.resize(size, settings.action_min[0]);
  bounds.high.resize(size, settings.action_max[0]);
  return bounds;
}

absl::Status CheckReward(float reward) {
  if (std::abs(reward) <= kLargestReward) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "a robot reported a reward of %g; rewards must be finite and within "
      "+-%g, so check how it computes them",
      reward, kLargestReward));
}

}  // namespace reflexd::learn
