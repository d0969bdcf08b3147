#pragma once

// The calls that tell how a model's versions do. See rollouts.proto. All are
// slow, and change nothing.

#include "server/rollouts/shadows.h"

namespace reflexd {

absl::Status GetOutcomes(Catalog& catalog, Dispatcher& dispatcher,
                         ExperienceLog& log,
                         const api::GetOutcomesRequest& request,
                         api::GetOutcomesResponse& response);
absl::Status CompareVersions(Catalog& catalog, Dispatcher& dispatcher,
                             ExperienceLog& log,
                             const api::CompareVersionsRequest& request,
                             api::CompareVersionsResponse& response);
absl::Status GetShadow(Catalog& catalog, Shadows& shadows, ExperienceLog& log,
                       const api::GetShadowRequest& request,
                       api::ShadowReport& response);

}  // namespace reflexd
