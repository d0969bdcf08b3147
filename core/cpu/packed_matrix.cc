#include "core/cpu/packed_matrix.h"

#include <cstring>

#include "core/base/narrow.h"
#include "core/cpu/context.h"

namespace reflexd::cpu {
namespace {

// Sets element `index` of those that start at `weights`.
void StoreWeight(float weight, Storage storage, float* weights, int64_t index) {
  if (storage == Storage::kFp32) {
    weights[index] = weight;
    return;
  }
  const uint16_t bits =
      storage == Storage::kBf16 ? RoundToBfloat16(weight) : RoundToHalf(weight);
  std::memcpy(reinterpret_cast<char*>(weights) + index * sizeof(bits), &bits,
              sizeof(bits));
}

}  // namespace

absl::StatusOr<PackedMatrix> PackedMatrix::Pack(absl::Span<const float> weights,
                                                absl::Span<const float> bias,
                                                int64_t units, int gates,
                                                int lanes, Storage storage) {
  // A smaller one stays in the first cache, and a narrower one may be a lone
  // strip. Neither bound depends on the processor, so the error does not.
  if (weights.size() < 8192 || gates * units <= 16) storage = Storage::kFp32;
  PackedMatrix packed;
  Strips& strips = packed.strips;
  strips.storage = storage;
  strips.count = PiecesOf(units, lanes) * gates;
  strips.depth = std::ssize(weights) / (gates * units);
  const int64_t vectors =
      1 + PiecesOf(strips.depth, storage == Storage::kFp32 ? 1 : 2);
  // An odd number of vectors keeps a tile's strips in different cache sets.
  strips.stride = (vectors | 1) * lanes;
  ASSIGN_OR_RETURN(packed.memory,
                   AlignedBuffer::Allocate(strips.count * strips.stride));
  strips.data = packed.memory.data();

  for (int gate = 0; gate < gates; ++gate) {
    for (int64_t unit = 0; unit < units; ++unit) {
      const int64_t source = gate * units + unit;
      const int64_t lane = unit % lanes;
      float* strip =
          packed.memory.data() + (unit / lanes * gates + gate) * strips.stride;
      strip[lane] = bias.empty() ? 0 : bias[source];
      for (int64_t k = 0; k < strips.depth; ++k) {
        StoreWeight(weights[source * strips.depth + k], storage, strip + lanes,
                    k * lanes + lane);
      }
    }
  }
  return packed;
}

}  // namespace reflexd::cpu
