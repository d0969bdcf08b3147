#pragma once

#include <cstdint>

#include "core/cuda/program.h"

namespace reflexd::cuda {

// Finishes a program whose instructions name values by their index in `sizes`:
// places the barriers, and turns the names into offsets, reusing memory where
// no thread can still be reading it.
absl::Status Schedule(absl::Span<const int64_t> sizes, Program& program);

}  // namespace reflexd::cuda
