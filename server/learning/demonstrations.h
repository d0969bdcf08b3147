#pragma once

#include "absl/functional/function_ref.h"
#include "core/learn/algorithm.h"
#include "core/train/dataset.h"

namespace reflexd {

// Gives `take` each reported step of a recording, session by session, and
// returns how many that was. The recording needs the policy's inputs, `reward`,
// and `executed` or the action's output. Without `session`, its rows are one
// robot's. A recording that does not fit is refused before the first step.
absl::StatusOr<int64_t> ReadDemonstrations(
    const Arrays& recording, const Graph& policy, size_t action_port,
    absl::FunctionRef<absl::Status(const learn::Transition&)> take);

}  // namespace reflexd
