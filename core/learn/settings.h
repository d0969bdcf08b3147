#pragma once

// The checks of Settings that all algorithms share.

#include <optional>
#include <vector>

#include "core/learn/algorithm.h"

namespace reflexd::learn {

// One entry for each element of the action. An infinite one is no bound.
struct Bounds {
  std::vector<float> low;
  std::vector<float> high;

  bool IsFinite() const;
};

// Checks the range of all that is set, the action port and the bounds.
absl::Status CheckSettings(const Settings& settings, const Graph& policy);

// Of settings that passed that check, for an action of `size` elements.
std::optional<Bounds> GivenBounds(const Settings& settings, int64_t size);

// No task pays more for a step, and sums of squares of these still fit a float.
inline constexpr double kLargestReward = 1e12;

// OUT_OF_RANGE for a reward that is larger, or not finite.
absl::Status CheckReward(float reward);

}  // namespace reflexd::learn
