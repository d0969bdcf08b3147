#pragma once

// What reflexd-convert keeps of a trainer for learning, as docs/convert.md
// describes it: how it explored, and its critic.

#include <optional>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"

namespace reflexd {

// The policy with a Sample layer where its trainer added noise, in place of the
// metadata that describe the noise. Its ports, its states, its normalizers and
// its plain results stay the same. A graph without such metadata comes back
// unchanged. Noise that cannot be sampled is INVALID_ARGUMENT.
absl::StatusOr<Graph> WithTrainersNoise(const Graph& graph);

absl::StatusOr<std::optional<Graph>> AttachedCritic(const Graph& graph);

}  // namespace reflexd
