#pragma once

// A model's guards, applied to the rows of an admitted job.

#include "server/sessions/step_job.h"

namespace reflexd {

// Before a row that has guards runs with `revision`. It may refuse the row.
void GuardInputs(StepJob& job, size_t row, const Revision& revision);

// After the job has run.
void GuardActions(StepJob& job);

// What a row's token must hold of its action, which is nothing unless change is
// bounded.
GivenAction ActionForToken(const StepJob& job, size_t row);

// At a row's commit, before its session changes.
void KeepEarlierAction(const StepJob& job, size_t row);

}  // namespace reflexd
