#pragma once

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Whether the guards would fit `version` if it became active in `state`. Those
// that differ from `before` are taken to be meant for it.
absl::Status CheckGuardsFit(const api::ModelSettings& before,
                            const ModelState& state, const Version& version);

// Puts lists of bounds into a new active version's order. Refuses a change
// after which robots would be on a version that the guards do not fit.
absl::Status KeepGuardsFitting(const ModelState& before, ModelState& after);

}  // namespace reflexd
