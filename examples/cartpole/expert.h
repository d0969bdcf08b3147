#pragma once

#include "reflex/v1/training.pb.h"

namespace cartpole {

// Runs of a regulator that sees the velocities too, as a dataset of what the
// policy would have observed and the force that the regulator chose.
reflex::v1::UploadDatasetRequest ExpertRuns(int runs, int steps);

}  // namespace cartpole
