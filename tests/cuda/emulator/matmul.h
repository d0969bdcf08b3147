#pragma once

// cublasLtMatmul on the host, by its documented rules.

#include "core/cuda/runtime.h"

namespace reflexd::emulator {

// What the call itself refuses: shapes, leading dimensions, types, alignment.
absl::Status CheckMatmul(const cuda::MatmulCall& call);

// For a call that has passed that check. Where the documentation leaves room it
// does the worse thing: ReLU turns NaN into 0, and TF32 truncates.
absl::Status RunMatmul(const cuda::MatmulCall& call);

}  // namespace reflexd::emulator
