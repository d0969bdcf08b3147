#pragma once

// The updates that `apply_every_rows` asks for, and the settings behind them.

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Why `settings` cannot gather, or cannot update automatically, on this
// version.
absl::Status CheckCanGather(const api::ModelSettings& settings,
                            const KeptVersion& kept);

// For `settings` that were `before` a moment ago. If the change asks for
// gathering or for automatic updates, refuses what `kept` cannot carry out, and
// turns on the gathering that those updates need.
absl::Status AdmitGatheringChange(const api::ModelSettings& before,
                                  api::ModelSettings& settings,
                                  const KeptVersion& kept);

// Makes each automatic update that is due. One that the bounds hold back is no
// error: it is logged, and GetNormalization tells of it. Slow.
absl::Status ApplyGathered(Catalog& catalog, const ModelState& state);

}  // namespace reflexd
