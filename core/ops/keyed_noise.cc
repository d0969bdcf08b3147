#include "core/ops/keyed_noise.h"

#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/base/random.h"

namespace reflexd::ops {
namespace {

// Never 0 or 1, not even as a float.
double OpenUnit(Random& random) {
  return (static_cast<double>(random.Next() >> 41) + 0.5) * 0x1p-23;
}

// The C library's logarithm and sine differ between machines in their last
// bits. These use only what IEEE 754 defines exactly, and are right to 1e-11.
double Log(double x) {
  constexpr auto kLeastMantissa =
      std::bit_cast<int64_t>(1 / std::numbers::sqrt2);
  const auto bits = std::bit_cast<int64_t>(x);
  const int64_t exponent = (bits - kLeastMantissa) >> 52;
  const auto mantissa = std::bit_cast<double>(bits - (exponent << 52));
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;  // Of atanh(s) / s.
  for (const double factor :
       {1.0 / 13, 1.0 / 11, 1.0 / 9, 1.0 / 7, 1.0 / 5, 1.0 / 3, 1.0})
    series = series * (s * s) + factor;
  return 2 * s * series + static_cast<double>(exponent) * std::numbers::ln2;
}

// The cosine and the sine of a share of a full turn.
std::pair<double, double> OnCircle(double turns) {
  const int eighth = static_cast<int>(turns * 8);
  const int quarters = (eighth + 1) / 2;
  const double x = (turns * 4 - quarters) * (std::numbers::pi / 2);
  double cosine = 1;
  double sine = 1;
  for (const double factor :
       {1.0 / 132, 1.0 / 90, 1.0 / 56, 1.0 / 30, 1.0 / 12, 1.0 / 2})
    cosine = 1 - cosine * (x * x * factor);
  for (const double factor : {1.0 / 110, 1.0 / 72, 1.0 / 42, 1.0 / 20, 1.0 / 6})
    sine = 1 - sine * (x * x * factor);
  sine *= x;
  const double turned[] = {cosine, -sine, -cosine, sine};
  return {turned[quarters % 4], turned[(quarters + 3) % 4]};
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
          kind == NoiseKind::kUniform ? unit : -Log(-Log(unit)));
    }
    return;
  }
  for (size_t i = 0; i < values.size(); i += 2) {  // Box and Muller's method.
    const double radius = std::sqrt(-2 * Log(OpenUnit(random)));
    const auto [cosine, sine] = OnCircle(OpenUnit(random));
    values[i] = static_cast<float>(radius * cosine);
    if (i + 1 < values.size())
      values[i + 1] = static_cast<float>(radius * sine);
  }
}

}  // namespace reflexd::ops
