#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

// Brings the states of admitted jobs' tokens up to date, by running the steps
// that their robots have logged since. Nothing observes those steps, and no
// session moves. It does a few milliseconds' worth, and returns true once no
// log is left.
bool ReplaySlice(absl::Span<StepJob* const> jobs);

}  // namespace reflexd
