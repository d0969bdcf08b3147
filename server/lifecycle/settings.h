#pragma once

#include "core/devices/devices.h"
#include "reflex/v1/models.pb.h"
#include "server/models/guard_settings.h"

namespace reflexd {

// Checks `changes`, and sets those fields of `settings` that they have.
absl::Status MergeSettings(const reflex::v1::ModelSettings& changes,
                           reflex::v1::ModelSettings& settings);

absl::StatusOr<PlacementOptions> PlacementOf(
    const reflex::v1::ModelSettings& settings);

absl::StatusOr<GuardSettings> GuardSettingsOf(
    const reflex::v1::ModelSettings& settings);

}  // namespace reflexd
