#pragma once

// Between the packed, little-endian elements of other people's protocols and
// the floats that models compute with.

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "core/graph/element_type.h"

namespace reflexd {

// Replaces `values`. It refuses an integer that a float would round.
absl::Status UnpackElements(ElementType type, absl::string_view bytes,
                            std::vector<float>& values);

// Replaces `bytes`.
void PackElements(ElementType type, absl::Span<const float> values,
                  std::string& bytes);

}  // namespace reflexd
