#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/observe/metrics.h"

namespace reflexd {

enum Guard : uint8_t {
  kActionMin,
  kActionMax,
  kMaxActionChange,
  kMaxInputDeviation,
};
inline constexpr std::array kGuards = {kActionMin, kActionMax, kMaxActionChange,
                                       kMaxInputDeviation};

// The guard's model setting, such as "action-min".
absl::string_view GuardName(Guard guard);

// A bit for each guard, as in reflex.v1.Guard.
using GuardSet = uint8_t;
constexpr GuardSet SetOf(Guard guard) { return 1 << guard; }
// Their names, with commas between them.
std::string GuardNames(GuardSet guards);

// A model's guards as they were set, before they meet a version's ports.
struct GuardSettings {
  // `bounds` has the text of each Guard's setting.
  static absl::StatusOr<GuardSettings> Parse(
      const std::array<absl::string_view, kGuards.size()>& bounds,
      absl::string_view on_violation, absl::string_view action_output);

  bool empty() const;
  bool operator==(const GuardSettings&) const = default;

  // For each Guard: no number, one for all elements, or one for each.
  std::array<std::vector<float>, kGuards.size()> bounds;
  bool refuses = false;
  std::string action_output;
};

// The rows that have broken each of a model's guards. Thread-safe.
struct GuardCounts {
  void Add(GuardSet guards, bool were_refused);

  std::array<Counter, kGuards.size()> clamped;
  std::array<Counter, kGuards.size()> refused;
};

}  // namespace reflexd
