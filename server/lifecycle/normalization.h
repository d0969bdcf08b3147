#pragma once

// What a person does with a version's statistics. See normalization.proto.

#include "server/lifecycle/catalog.h"

namespace reflexd {

// `samples` is the request's tensor, if it has one.
absl::Status UpdateNormalization(Catalog& catalog,
                                 const api::UpdateNormalizationRequest& request,
                                 const InputTensor& samples,
                                 api::Normalization& response);
absl::Status GetNormalization(Catalog& catalog, Store& store,
                              const api::GetNormalizationRequest& request,
                              api::Normalization& response);
absl::Status RollbackNormalization(
    Catalog& catalog, Store& store,
    const api::RollbackNormalizationRequest& request,
    api::RollbackNormalizationResponse& response);
absl::Status FreezeNormalization(Catalog& catalog,
                                 const api::FreezeNormalizationRequest& request,
                                 api::FreezeNormalizationResponse& response);

}  // namespace reflexd
