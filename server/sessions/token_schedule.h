#pragma once

#include <cstddef>
#include <cstdint>

#include "server/sessions/step_job.h"

namespace reflexd {

// Whether the reply has a state token for this row. `statistics` is the
// StatisticsId of the revision that the row runs with. It is asked once for
// each row that is not refused, a retry included.
inline bool WantsToken(const StepJob& job, size_t /*row*/,
                       uint32_t /*statistics*/) {
  return job.request.return_states;
}

}  // namespace reflexd
