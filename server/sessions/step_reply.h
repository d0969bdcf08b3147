#pragma once

#include <vector>

#include "server/sessions/step_job.h"

namespace reflexd {

// Fills in what a checked job's result lacks: marks, state tokens, a retry's
// stored reply, and NaN for a refused row. `scratch` keeps its memory between
// calls.
void CompleteReply(StepJob& job, std::vector<float>& scratch);

}  // namespace reflexd
