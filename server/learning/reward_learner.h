#pragma once

#include "server/learning/explorations.h"
#include "server/training/learner.h"

namespace reflexd {

// With `explorations` bound, a LearnerFactory. Its learner improves a policy by
// the rewards that exploring sessions report. `explorations` must outlive it.
absl::StatusOr<std::unique_ptr<Learner>> MakeRewardLearner(
    Explorations& explorations, const TrainingContext& context,
    stored::Job& record, const JobCheckpoint& start);

}  // namespace reflexd
