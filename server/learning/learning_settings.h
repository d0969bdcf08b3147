#pragma once

// What a job's settings mean to an algorithm.

#include <memory>

#include "core/learn/algorithm.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// Refuses what has no meaning for the job's algorithm. It leaves the critic and
// the memory to the caller.
absl::StatusOr<learn::Settings> LearningSettingsOf(
    const api::Job& job, const Graph& policy, const api::ModelSettings& model);

absl::StatusOr<std::unique_ptr<learn::Algorithm>> NewAlgorithm(
    api::Algorithm algorithm, Backend& backend, const learn::Start& start,
    const learn::Settings& settings);

}  // namespace reflexd
