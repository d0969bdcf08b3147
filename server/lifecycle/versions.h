#pragma once

// Changes to which versions a model has and serves. See models.proto.

#include "server/lifecycle/catalog.h"

namespace reflexd {

absl::Status ActivateVersion(Catalog& catalog,
                             const api::ActivateVersionRequest& request,
                             api::ActivateVersionResponse& response);
absl::Status SetCanary(Catalog& catalog, const api::SetCanaryRequest& request,
                       api::SetCanaryResponse& response);
absl::Status RevokeVersion(Catalog& catalog,
                           const api::RevokeVersionRequest& request,
                           api::RevokeVersionResponse& response);
absl::Status UpdateModel(Catalog& catalog, Devices& devices,
                         const api::UpdateModelRequest& request,
                         api::UpdateModelResponse& response);
absl::Status DeleteModel(Catalog& catalog, const Dispatcher& dispatcher,
                         const api::DeleteModelRequest& request,
                         api::DeleteModelResponse& response);

// What ActivateVersion does within its change.
absl::Status Activate(uint64_t version, bool allow_port_change, Edit& edit);

// Refuses a candidate whose ports differ from the active version's.
absl::Status CheckSamePorts(const ModelState& state, const Version& candidate);
void MakeActive(uint64_t version, ModelState& state);

// Removes what the retention limit no longer spares, and says whether there was
// any.
bool ApplyRetention(const CatalogOptions& options, ModelState& state);
// The same in the store, for versions that have fallen out of use since.
absl::Status EnforceRetention(Catalog& catalog, const ModelState& state);

}  // namespace reflexd
