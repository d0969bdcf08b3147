#include "core/cpu/packed_matrix.h"

namespace reflexd::cpu {

absl::StatusOr<PackedMatrix> PackedMatrix::Pack(absl::Span<const float> weights,
                                                absl::Span<const float> bias,
                                                int64_t units, int gates,
                                                int lanes) {
  PackedMatrix packed;
  Strips& strips = packed.strips;
  strips.count = (units + lanes - 1) / lanes * gates;
  strips.depth = std::ssize(weights) / (gates * units);
  // An odd number of vectors keeps a tile's strips in different cache sets.
  strips.stride = ((strips.depth + 1) | 1) * lanes;
  ASSIGN_OR_RETURN(packed.memory,
                   AlignedBuffer::Allocate(strips.count * strips.stride));
  strips.data = packed.memory.data();

  for (int gate = 0; gate < gates; ++gate) {
    for (int64_t unit = 0; unit < units; ++unit) {
      const int64_t strip = unit / lanes * gates + gate;
      const int64_t source = gate * units + unit;
      float* column =
          packed.memory.data() + strip * strips.stride + unit % lanes;
      column[0] = bias.empty() ? 0 : bias[source];
      for (int64_t k = 0; k < strips.depth; ++k) {
        column[(k + 1) * lanes] = weights[source * strips.depth + k];
      }
    }
  }
  return packed;
}

}  // namespace reflexd::cpu
