#pragma once

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Whether the model's guards fit `version`.
absl::Status CheckGuardsFit(const ModelState& state, const Version& version);

// Refuses a change after which robots would be on a version that the guards do
// not fit, whether it changes the guards or the versions.
absl::Status CheckGuardsStillFit(const ModelState& before,
                                 const ModelState& after);

}  // namespace reflexd
