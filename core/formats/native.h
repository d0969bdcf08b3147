#pragma once

// The native file: safetensors, with the graph as JSON in its metadata.
// See docs/models.md.

#include <optional>
#include <string>

#include "core/formats/checkpoint.h"

namespace reflexd {

// The same graph always gives the same bytes. `example` must have the graph's
// ports.
std::string WriteNative(const Graph& graph,
                        const std::optional<Example>& example = std::nullopt);

// Does not replay the example: ParseCheckpoint does.
absl::StatusOr<Checkpoint> ReadNative(absl::string_view bytes);

}  // namespace reflexd
