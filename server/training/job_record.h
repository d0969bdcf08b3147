#pragma once

// A job as the store has it: its record, and its checkpoint as the data.

#include <string>
#include <vector>

#include "server/lifecycle/catalog.h"

namespace reflexd {

inline constexpr char kJobKind[] = "job";
inline constexpr int kHistoryPoints = 256;

// All that a job needs to go on from between two steps.
struct JobCheckpoint {
  Graph policy;                // As it would be published.
  std::vector<float> numbers;  // Whatever else its learner needs.
  stored::Job record;          // As it was at that moment.
};

// Saves the record. The stored checkpoint stays.
absl::Status SaveJob(Store& store, const stored::Job& record,
                     const RequestKey& request = {});
// Saves both, and returns the record as it is now stored.
absl::StatusOr<stored::Job> SaveCheckpoint(Store& store,
                                           JobCheckpoint checkpoint);
absl::StatusOr<JobCheckpoint> ReadCheckpoint(Store& store,
                                             const stored::Job& record);

// Adds a point to the job's history, which thins itself out as it grows.
void AddToHistory(stored::Job& record, const api::Progress& point);

// "running", "succeeded" and so on.
std::string JobStateName(api::JobState state);

// Keeps the latest few.
void AddNotice(api::Job& job, const std::string& notice);

}  // namespace reflexd
