#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

// A job may turn logits into an index. Its start and its end move exploring
// sessions unasked, so a row is refused if `next` has outputs of other sizes
// than its robot last got. The request tells that even if the session is lost.
absl::Status CheckKeepsItsKind(const ModelSnapshot& snapshot,
                               const StepJob& job, size_t row,
                               const Version& next);

}  // namespace reflexd
