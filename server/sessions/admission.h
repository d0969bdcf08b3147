#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

// Claims the job's sessions, and decides what each row does and on which
// version. Returns false, claiming none, if another job holds one of them.
bool Admit(SessionTable& table, const ModelSnapshot& snapshot, TimePoint now,
           StepJob& job);

// Whether an admitted job explores a version that is not yet ready for that.
bool AwaitsExplorer(const StepJob& job);

// Keeps the new state of each row that ran, unless the job was refused, and
// gives back all that its admission and its run took.
void Commit(SessionTable& table, TimePoint now, StepJob& job);

}  // namespace reflexd
