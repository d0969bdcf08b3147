#pragma once

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Makes a version of the stored checkpoint, unless it has one, and saves that
// it has.
absl::Status PublishCheckpoint(Catalog& catalog, stored::Job& record, bool hold,
                               bool only_if_improved,
                               api::PublishJobResponse& response);

// Why a job should not activate a version by itself now, or null.
const char* ReasonToHold(const Catalog& catalog, const stored::Job& record);

}  // namespace reflexd
