#pragma once

// Between sessions and the rows of an RLtools state. `model` describes the
// version that they are on, and all of its state must belong to GRU layers.

#include "client/saved/rltools_state.h"
#include "client/saved/session_file.h"
#include "reflex/v1/models.pb.h"

namespace reflexd::saved {

absl::StatusOr<RltoolsState> ToRltools(const Sessions& sessions,
                                       const reflex::v1::ModelInfo& model);

// `state` must have an id for each row. Rows that have run no step are left
// out.
absl::StatusOr<Sessions> FromRltools(const RltoolsState& state,
                                     const reflex::v1::ModelInfo& model);

}  // namespace reflexd::saved
