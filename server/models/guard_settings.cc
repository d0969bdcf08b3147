#include "server/models/guard_settings.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr size_t kMaxBoundBytes = size_t{1} << 20;

absl::Status CheckBound(Guard guard, float bound) {
  if (std::isinf(bound) && (bound > 0) == (guard == kActionMin))
    return Invalid("no value can keep the bound %g", bound);
  if (bound < 0 && guard != kActionMin && guard != kActionMax)
    return Invalid("a distance cannot be %g; give 0 or more", bound);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> ParseBounds(Guard guard,
                                               absl::string_view text) {
  std::vector<float> bounds;
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || text == "none") return bounds;
  if (text.size() > kMaxBoundBytes)
    return Invalid("it is over the limit of %s", FormatBytes(kMaxBoundBytes));
  for (const absl::string_view word : absl::StrSplit(text, '/')) {
    float& bound = bounds.emplace_back();
    if (!absl::SimpleAtof(word, &bound) || std::isnan(bound)) {
      return Invalid(
          "%s is not a number; give one number, one for each element as in "
          "0.5/0.5/1, or none",
          Quote(word));
    }
    RETURN_IF_ERROR(CheckBound(guard, bound));
  }
  return bounds;
}

}  // namespace

absl::string_view GuardName(Guard guard) {
  constexpr std::array kNames = {"action-min", "action-max",
                                 "max-action-change", "max-input-deviation"};
  return kNames[guard];
}

std::string GuardNames(GuardSet guards) {
  std::string names;
  for (const Guard guard : kGuards) {
    if ((guards & SetOf(guard)) != 0)
      absl::StrAppend(&names, names.empty() ? "" : ",", GuardName(guard));
  }
  return names;
}

absl::StatusOr<GuardSettings> GuardSettings::Parse(
    const std::array<absl::string_view, kGuards.size()>& bounds,
    absl::string_view on_violation, absl::string_view action_output) {
  GuardSettings settings{.refuses = on_violation == "refuse",
                         .action_output = std::string(action_output)};
  if (!on_violation.empty() && on_violation != "clamp" && !settings.refuses) {
    return Invalid("on-violation is clamp or refuse, not %s",
                   Quote(on_violation));
  }
  for (const Guard guard : kGuards) {
    ASSIGN_OR_RETURN(
        settings.bounds[guard],
        Within(GuardName(guard), ParseBounds(guard, bounds[guard])));
  }
  return settings;
}

bool GuardSettings::empty() const {
  return std::ranges::all_of(bounds, &std::vector<float>::empty);
}

void GuardCounts::Add(GuardSet guards, bool were_refused) {
  for (const Guard guard : kGuards) {
    if ((guards & SetOf(guard)) != 0)
      (were_refused ? refused : clamped)[guard].Add();
  }
}

}  // namespace reflexd
