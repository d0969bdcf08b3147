#include "server/lifecycle/guard_fit.h"

#include "core/base/status.h"
#include "server/lifecycle/settings.h"

namespace reflexd {

absl::Status CheckGuardsFit(const ModelState& state, const Version& version) {
  ASSIGN_OR_RETURN(const GuardSettings settings,
                   GuardSettingsOf(state.record.settings()));
  return Guards::Fit(settings, version).status();
}

absl::Status CheckGuardsStillFit(const ModelState& before,
                                 const ModelState& after) {
  ASSIGN_OR_RETURN(const GuardSettings settings,
                   GuardSettingsOf(after.record.settings()));
  if (settings.empty()) return absl::OkStatus();
  const bool are_new = GuardSettingsOf(before.record.settings()) !=
                       absl::StatusOr<GuardSettings>(settings);
  const auto is_served = [](const ModelState& state, uint64_t number) {
    return number == state.record.active_version() ||
           number == state.record.canary_version();
  };
  // An upload that changes the ports and the guards together leaves the
  // sessions of the old ports behind.
  const bool keeps_active =
      before.record.active_version() == after.record.active_version();
  for (const auto& [number, kept] : after.versions) {
    const bool has_sessions =
        kept->loaded->sessions() > 0 && !kept->record.revoked();
    if (is_served(after, number) ? !are_new && is_served(before, number)
                                 : !(are_new && keeps_active && has_sessions))
      continue;
    const absl::Status status = Guards::Fit(settings, *kept->loaded).status();
    if (status.ok()) continue;
    return are_new ? status : absl::FailedPreconditionError(status.message());
  }
  return absl::OkStatus();
}

}  // namespace reflexd
