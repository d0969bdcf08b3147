#pragma once

// What `train` and `learn` have in common.

#include <functional>
#include <string>

#include "absl/types/span.h"
#include "client/cli/connection.h"
#include "reflex/v1/training.pb.h"

namespace reflexd::cli {

// A message's field that is an option of the same name, with '-' for '_'.
struct FieldOption {
  const char* field;
  const char* placeholder;
  const char* help;
};

using FieldSetter = std::function<absl::Status(const std::string& field,
                                               const std::string& text)>;

void DeclareFields(Arguments& arguments, absl::Span<const FieldOption> options,
                   const FieldSetter& set);
// --freeze.
void DeclareFreezing(Arguments& arguments,
                     reflex::v1::TrainingSettings& settings);
// --hold and --publish-every.
void DeclareHoldAndPeriod(Arguments& arguments,
                          reflex::v1::TrainingSettings& settings);

// Refuses a count of 0, which the protocol would read as the default.
absl::Status CheckCount(const std::string& text);

// Follows the job that `request` has started, or with `detach` prints its id.
// If `job` is a refusal, it deletes the request's datasets.
absl::Status FollowStartedJob(const Settings& settings,
                              const Connection& server,
                              const reflex::v1::StartJobRequest& request,
                              const absl::StatusOr<reflex::v1::Job>& job,
                              bool detach);

}  // namespace reflexd::cli
