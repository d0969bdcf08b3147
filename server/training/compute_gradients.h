#pragma once

#include "server/training/job_run.h"

namespace reflexd {

// Training.ComputeGradients. Slow.
absl::Status ComputeGradients(const TrainingContext& context,
                              const api::ComputeGradientsRequest& request,
                              absl::Span<const InputTensor> arrays,
                              api::ComputeGradientsResponse& response);

}  // namespace reflexd
