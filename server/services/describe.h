#pragma once

// The methods of Models that only read memory.

#include "server/lifecycle/catalog.h"
#include "server/services/convert.h"

namespace reflexd {

void WritePorts(const Version& version, Repeated<api::PortInfo>& inputs,
                Repeated<api::PortInfo>& outputs);

absl::Status GetModel(Catalog& catalog, const api::GetModelRequest& request,
                      api::GetModelResponse& response);
absl::Status ListModels(Catalog& catalog, const api::ListModelsRequest& request,
                        api::ListModelsResponse& response);
absl::Status ListSessions(const Dispatcher& dispatcher,
                          const api::ListSessionsRequest& request,
                          api::ListSessionsResponse& response);

}  // namespace reflexd
