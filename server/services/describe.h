#pragma once

// The methods of Models that only read memory.

#include "server/lifecycle/catalog.h"

namespace reflexd {

absl::Status GetModel(Catalog& catalog, const api::GetModelRequest& request,
                      api::GetModelResponse& response);
absl::Status ListModels(Catalog& catalog, const api::ListModelsRequest& request,
                        api::ListModelsResponse& response);
absl::Status ListSessions(Catalog& catalog,
                          const api::ListSessionsRequest& request,
                          api::ListSessionsResponse& response);

}  // namespace reflexd
