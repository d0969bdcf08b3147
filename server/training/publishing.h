#pragma once

// Makes a version of a job's stored checkpoint, unless it has one. The version
// and the job's record of it are written in one transaction, and `record`
// changes only if that succeeds. Slow.

#include <string>

#include "server/lifecycle/catalog.h"

namespace reflexd {

// As the job's policy says. The version is held if the learner gives a
// `reason_to_hold`, or if activating it would undo what an operator did.
absl::Status PublishByPolicy(Catalog& catalog, Store& store, Devices& devices,
                             stored::Job& record,
                             const std::string& reason_to_hold);

// For a job that has begun with a description: makes its checkpoint the model's
// first version, so that sessions can open. That is no publication.
absl::Status CreateModelIfAbsent(Catalog& catalog, Store& store,
                                 Devices& devices, stored::Job& record);

// As a person asks, whatever has happened to the model meanwhile.
absl::Status PublishOnRequest(Catalog& catalog, Store& store, Devices& devices,
                              stored::Job& record,
                              const api::PublishJobRequest& request,
                              api::PublishJobResponse& response);

}  // namespace reflexd
