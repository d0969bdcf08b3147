#pragma once

#include "server/learning/explorations.h"
#include "server/training/learner.h"

namespace reflexd {

// A job with `learning` in its settings gets a learner that improves its policy
// by the rewards that exploring sessions report, and any other a supervised
// one. `explorations` must outlive them.
LearnerFactory LearnerFactoryWith(Explorations& explorations);

}  // namespace reflexd
