#pragma once

// Changes to which versions a model has and serves. See models.proto.

#include "server/lifecycle/catalog.h"

namespace reflexd {

absl::Status ActivateVersion(Catalog& catalog,
                             const api::ActivateVersionRequest& request,
                             api::ActivateVersionResponse& response);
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

// For a request that names a version to serve.
absl::StatusOr<const Version*> FindServable(const ModelState& state,
                                            uint64_t version);
// Refuses a candidate whose ports differ from the active version's.
absl::Status CheckSamePorts(const ModelState& state, const Version& candidate);
// Ends the canary, and a shadow that no longer fits. `state` must have
// `version`.
void MakeActive(uint64_t version, ModelState& state);
void EndCanary(stored::Model& record);
// Says whether a version's sessions must leave it at their next step.
void SetVacated(uint64_t version, bool vacated, ModelState& state);

// Removes what the retention limit no longer spares, and says whether there was
// any.
bool ApplyRetention(const CatalogOptions& options, ModelState& state);
// The same in the store, for versions that have fallen out of use since.
absl::Status EnforceRetention(Catalog& catalog, const ModelState& state);

}  // namespace reflexd
