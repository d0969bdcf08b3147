#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

absl::Status CheckSessionId(absl::string_view id);

// Checks all that needs no session or version, and fills in the job's `scan`.
// It takes no lock.
void ScanRequest(StepJob& job);

}  // namespace reflexd
