#pragma once

// Between the packed, little-endian elements of other people's protocols and
// the values that models take.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/graph/element_type.h"
#include "core/plan/input_values.h"

namespace reflexd {

// A view of `bytes` themselves for uint8, and otherwise of `unpacked`, which it
// replaces. It refuses an integer that a float would round.
absl::StatusOr<InputValues> UnpackElements(ElementType type,
                                           absl::string_view bytes,
                                           std::vector<float>& unpacked);

// Replaces `bytes`.
void PackElements(ElementType type, absl::Span<const float> values,
                  std::string& bytes);

}  // namespace reflexd
