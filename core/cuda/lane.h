#pragma once

#include <memory>

#include "core/cuda/resident_model.h"

namespace reflexd::cuda {

// A stream with its staging memory, working memory and graphs, all made now.
absl::StatusOr<std::unique_ptr<Lane>> NewCudaLane(ResidentModel& model);

}  // namespace reflexd::cuda
