#pragma once

// The model description that people write by hand. See docs/models.md.

#include <optional>
#include <string>

#include "core/formats/checkpoint.h"

namespace reflexd {

// Lists every value, so that reading it gives the same graph bit for bit.
// `example` must have the graph's ports and be finite.
std::string WriteJson(const Graph& graph,
                      const std::optional<Example>& example = std::nullopt);

// Does not replay the example: ParseCheckpoint does.
absl::StatusOr<Checkpoint> ReadJson(absl::string_view text);

}  // namespace reflexd
