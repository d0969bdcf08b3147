#pragma once

#include "core/formats/checkpoint.h"

namespace reflexd {

// From the first bytes. For a file that is none of ours, says what it seems to
// be and what to bring instead.
absl::StatusOr<Format> DetectFormat(absl::string_view bytes);

}  // namespace reflexd
