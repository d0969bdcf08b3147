#pragma once

// The networks that SAC runs: the parts of a prepared policy, and the critics.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/learn/algorithm.h"

namespace reflexd::learn::sac {

// Critics take actions in units that put the policy's reach at ±1. This is how
// one element of the action, and of the Sample layer's result, relates to them.
struct ActionAxis {
  float center = 0;    // In the action's units, like the next two.
  float low = 0;       // Finite.
  float high = 0;      // Finite.
  float per_unit = 0;  // 0 for an element that a residual may not change.
  float gain = 0;      // The critics' value is gain * sampled + shift.
  float shift = 0;
};

struct ActionSpace {
  std::vector<ActionAxis> axes;
  bool squashed = true;
  // Where the features hold a frozen policy's action, which is then the center.
  std::optional<int64_t> center_at;

  int64_t size() const { return std::ssize(axes); }
  float Normalized(float action, int64_t i, const float* features) const {
    const float center = center_at ? features[*center_at + i] : axes[i].center;
    return (action - center) * axes[i].per_unit;
  }
};

// A Standardize layer whose statistics follow some of the features.
struct FeatureNormalizer {
  std::string layer;
  int64_t offset = 0;
  int64_t size = 0;
};

// The features are what the replay buffer keeps of a step: its observation, and
// for a residual also the frozen policy's action and memory.
struct PolicyParts {
  Graph actor;  // From the features to the means and the log-stddevs.
  std::optional<Graph> frozen;  // From the observation to the features.
  int64_t features = 0;
  ActionSpace actions;
  std::vector<FeatureNormalizer> normalizers;
};

// `policy` has been prepared with these settings.
absl::StatusOr<PolicyParts> SplitPolicy(const Graph& policy,
                                        const Settings& settings);

// Both kinds of critics take the features and then the action, as one input,
// and give a value from each critic.
absl::StatusOr<Graph> NewCritics(int64_t inputs, int64_t width, uint64_t seed);
// Unset if `critic` does not judge this policy's actions.
std::optional<Graph> KeptCritics(const Graph& critic, const Graph& policy,
                                 int64_t actions);
// Whether `actions` is ±1 over the range of the policy `before` it was
// prepared, as that policy's critics expect.
bool SuitsKeptCritics(const Graph& before, const Settings& settings,
                      const ActionSpace& actions);

// For the hidden layers of a network that goes with `policy`.
int64_t WidthFor(const Graph& policy, int64_t inputs);

}  // namespace reflexd::learn::sac
