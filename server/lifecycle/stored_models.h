#pragma once

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Loads what the store says of a model, reusing the versions of `known`.
// `flagged` overrides the stored settings in placing them. Slow.
absl::StatusOr<ModelState> LoadModel(Store& store, Devices& devices,
                                     const ModelState& known,
                                     const StoredModel& stored,
                                     const api::ModelSettings& flagged = {});

}  // namespace reflexd
