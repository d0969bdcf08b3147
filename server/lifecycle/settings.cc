#include "server/lifecycle/settings.h"

#include <algorithm>

#include "core/base/status.h"

namespace reflexd {

using reflex::v1::ModelSettings;

absl::Status MergeSettings(const ModelSettings& changes,
                           ModelSettings& settings) {
  RETURN_IF_ERROR(PlacementOf(changes).status());
  RETURN_IF_ERROR(GuardSettingsOf(changes).status());
  const double prior = changes.gather_prior_count();
  if (!(prior >= 0 && prior <= 1e18)) {
    return Invalid("gather_prior_count must be from 0 to 1e18, not %g", prior);
  }
  constexpr uint64_t kSmallestLog = 1 << 20;
  if (changes.record_max_bytes() != 0 &&
      changes.record_max_bytes() < kSmallestLog) {
    return Invalid("record_max_bytes must be at least %d, or 0 for 1 GiB",
                   kSmallestLog);
  }
  if (!changes.GetReflection()->GetUnknownFields(changes).empty()) {
    return Invalid("this server does not know one of the settings; upgrade it");
  }
  settings.MergeFrom(changes);
  return absl::OkStatus();
}

absl::StatusOr<PlacementOptions> PlacementOf(const ModelSettings& settings) {
  constexpr uint32_t kLargestBatch = 65'536;
  PlacementOptions options;
  if (!settings.device().empty()) {
    ASSIGN_OR_RETURN(options.device, ParseDeviceChoice(settings.device()));
  }
  if (!settings.precision().empty()) {
    ASSIGN_OR_RETURN(options.precision, ParsePrecision(settings.precision()));
  }
  if (settings.expected_batch() > kLargestBatch) {
    return Invalid("expected_batch must be at most %d", kLargestBatch);
  }
  options.expected_batch = std::max(settings.expected_batch(), 1U);
  return options;
}

absl::StatusOr<GuardSettings> GuardSettingsOf(const ModelSettings& settings) {
  return GuardSettings::Parse(
      {settings.action_min(), settings.action_max(),
       settings.max_action_change(), settings.max_input_deviation()},
      settings.on_violation(), settings.action_output());
}

}  // namespace reflexd
