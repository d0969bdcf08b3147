#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

// Fills in what a checked job's result lacks: marks, state tokens, a retry's
// stored reply, and NaN for a refused row.
void CompleteReply(StepJob& job);

}  // namespace reflexd
