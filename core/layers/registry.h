#pragma once

#include <string>
#include <vector>

#include "core/graph/layer.h"

namespace reflexd {

// The layer whose type() and options() these are. Refuses an unknown type or
// option by name.
absl::StatusOr<LayerPtr> MakeLayer(absl::string_view type,
                                   const Options& options);

std::vector<std::string> LayerTypes();

}  // namespace reflexd
