#pragma once

#include "server/training/learner.h"

namespace reflexd {

// A LearnerFactory. Its learner fits a model's outputs to targets, from the
// job's dataset or, for a live job, from the batches that it is fed.
absl::StatusOr<std::unique_ptr<Learner>> MakeSupervisedLearner(
    const TrainingContext& context, stored::Job& record,
    const JobCheckpoint& start);

}  // namespace reflexd
