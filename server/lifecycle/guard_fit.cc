#include "server/lifecycle/guard_fit.h"

#include <array>
#include <charconv>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "server/lifecycle/settings.h"

namespace reflexd {
namespace {

std::string BoundsText(const std::vector<float>& bounds) {
  return absl::StrJoin(bounds, "/", [](std::string* text, float bound) {
    std::array<char, 32> digits{};
    text->append(digits.data(),
                 std::to_chars(digits.begin(), digits.end(), bound).ptr);
  });
}

// `settings` for `to`. The bounds that they share with `before` are for `from`.
absl::StatusOr<api::ModelSettings> CarriedSettings(
    const api::ModelSettings& before, api::ModelSettings settings,
    const Version& from, const Version& to) {
  ASSIGN_OR_RETURN(const GuardSettings earlier, GuardSettingsOf(before));
  ASSIGN_OR_RETURN(GuardSettings kept, GuardSettingsOf(settings));
  for (const Guard guard : kGuards) {
    if (kept.bounds[guard] != earlier.bounds[guard]) kept.bounds[guard].clear();
  }
  ASSIGN_OR_RETURN(const GuardSettings carried, CarryOver(kept, from, to));
  constexpr std::array kTexts = {
      &api::ModelSettings::mutable_action_min,
      &api::ModelSettings::mutable_action_max,
      &api::ModelSettings::mutable_max_action_change,
      &api::ModelSettings::mutable_max_input_deviation};
  for (const Guard guard : kGuards) {
    if (carried.bounds[guard] != kept.bounds[guard])
      *(settings.*kTexts[guard])() = BoundsText(carried.bounds[guard]);
  }
  return settings;
}

bool IsServed(const ModelState& state, uint64_t version) {
  return version == state.record.active_version() ||
         version == state.record.canary_version();
}

}  // namespace

absl::Status CheckGuardsFit(const api::ModelSettings& before,
                            const ModelState& state, const Version& version) {
  ASSIGN_OR_RETURN(const KeptVersion* active, state.Find(0));
  ASSIGN_OR_RETURN(const api::ModelSettings carried,
                   CarriedSettings(before, state.record.settings(),
                                   *active->loaded, version));
  ASSIGN_OR_RETURN(const GuardSettings settings, GuardSettingsOf(carried));
  return Guards::Fit(settings, version).status();
}

absl::Status KeepGuardsFitting(const ModelState& before, ModelState& after) {
  ASSIGN_OR_RETURN(const GuardSettings earlier,
                   GuardSettingsOf(before.record.settings()));
  ASSIGN_OR_RETURN(const GuardSettings settings,
                   GuardSettingsOf(after.record.settings()));
  if (settings.empty() || !after.exists()) return absl::OkStatus();
  const bool are_new = settings != earlier;
  const auto refuse = [&](const absl::Status& why) {
    return are_new ? why : absl::FailedPreconditionError(why.message());
  };
  const bool keeps_active =
      before.record.active_version() == after.record.active_version();
  if (before.exists() && !keeps_active) {
    ASSIGN_OR_RETURN(const KeptVersion* from, before.Find(0));
    ASSIGN_OR_RETURN(const KeptVersion* to, after.Find(0));
    const auto carried =
        CarriedSettings(before.record.settings(), after.record.settings(),
                        *from->loaded, *to->loaded);
    if (!carried.ok()) return refuse(carried.status());
    *after.record.mutable_settings() = *carried;
  }
  for (const auto& [number, kept] : after.versions) {
    // An upload that changes the ports and the guards together leaves the
    // sessions of the old ports behind.
    const bool keeps_robots =
        keeps_active && kept->loaded->sessions() > 0 && !kept->record.revoked();
    const bool matters = IsServed(after, number)
                             ? are_new || !IsServed(before, number)
                             : are_new && keeps_robots;
    if (!matters) continue;
    const absl::Status fit =
        CheckGuardsFit(after.record.settings(), after, *kept->loaded);
    if (!fit.ok()) return refuse(fit);
  }
  return absl::OkStatus();
}

}  // namespace reflexd
