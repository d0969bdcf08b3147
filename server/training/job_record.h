#pragma once

// A job as the store has it: its record, and its checkpoint as the data.

#include <optional>
#include <string>

#include "core/train/trainer.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

inline constexpr char kJobKind[] = "job";

// Without a state, the stored checkpoint stays.
absl::Status SaveJob(Store& store, stored::Job& record,
                     const TrainerState* state);
absl::StatusOr<TrainerState> ReadJobState(Store& store,
                                          const stored::Job& record);

// "running", "succeeded" and so on.
std::string JobStateName(api::JobState state);

// Keeps the latest few.
void AddNotice(api::Job& job, const std::string& notice);

}  // namespace reflexd
