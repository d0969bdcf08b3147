#pragma once

// Changes to a model's canary and shadow. See models.proto.

#include "server/lifecycle/catalog.h"

namespace reflexd {

absl::Status SetCanary(Catalog& catalog, const api::SetCanaryRequest& request,
                       api::SetCanaryResponse& response);
absl::Status SetShadow(Catalog& catalog, const api::SetShadowRequest& request,
                       api::SetShadowResponse& response);

// Ends the canary that `judged` has, and moves its sessions. If anyone has
// ended or set the canary since, it does nothing.
absl::Status EndFailedCanary(Catalog& catalog, const ModelState& judged,
                             const std::string& reason);

}  // namespace reflexd
