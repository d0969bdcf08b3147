#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "core/base/aligned_buffer.h"
#include "core/cpu/kernels.h"

namespace reflexd::cpu {

// A weight matrix and its bias, rearranged once into Strips.
struct PackedMatrix {
  // `weights` is [gates * units, depth]; `bias` is [gates * units] or empty.
  // `storage` holds only for a matrix that is large enough to gain from it.
  static absl::StatusOr<PackedMatrix> Pack(absl::Span<const float> weights,
                                           absl::Span<const float> bias,
                                           int64_t units, int gates, int lanes,
                                           Storage storage);

  AlignedBuffer memory;
  Strips strips;
};

}  // namespace reflexd::cpu
