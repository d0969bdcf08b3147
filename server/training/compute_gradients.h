#pragma once

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Training.ComputeGradients. Slow.
absl::Status ComputeGradients(const Catalog& catalog, Devices& devices,
                              MemoryBudget& memory,
                              const api::ComputeGradientsRequest& request,
                              absl::Span<const InputTensor> arrays,
                              api::ComputeGradientsResponse& response);

}  // namespace reflexd
