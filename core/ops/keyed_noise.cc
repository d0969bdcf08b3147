#include "core/ops/keyed_noise.h"

#include <cmath>
#include <numbers>

#include "core/base/random.h"

namespace reflexd::ops {
namespace {

// Never 0 or 1, not even as a float.
double OpenUnit(Random& random) {
  return (static_cast<double>(random.Next() >> 41) + 0.5) * 0x1p-23;
}

uint64_t Mixed(uint64_t a, uint64_t b) {
  return Random(Random(a).Next() ^ b).Next();
}

}  // namespace

uint64_t StepKey(uint64_t key, absl::string_view session, uint64_t step) {
  return Mixed(Random(key, session).Next(), step);
}

uint64_t NoiseStream(absl::string_view layer) {
  return Random(0, layer).Next();
}

void DrawNoise(NoiseKind kind, uint64_t step_key, uint64_t stream,
               absl::Span<float> values) {
  Random random(Mixed(step_key, stream));
  if (kind != NoiseKind::kNormal) {
    for (float& value : values) {
      const double unit = OpenUnit(random);
      value = static_cast<float>(
          kind == NoiseKind::kUniform ? unit : -std::log(-std::log(unit)));
    }
    return;
  }
  for (size_t i = 0; i < values.size(); i += 2) {  // Box and Muller's method.
    const double radius = std::sqrt(-2 * std::log(OpenUnit(random)));
    const double angle = 2 * std::numbers::pi * OpenUnit(random);
    values[i] = static_cast<float>(radius * std::cos(angle));
    if (i + 1 < values.size())
      values[i + 1] = static_cast<float>(radius * std::sin(angle));
  }
}

}  // namespace reflexd::ops
