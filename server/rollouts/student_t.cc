#include "server/rollouts/student_t.h"

#include <cmath>
#include <numbers>

namespace reflexd {
namespace {

// With t = sqrt(degrees) * tan(angle), the density of the angle is proportional
// to cos(angle)^(degrees - 1). This integrates that by Simpson's rule.
double AngleIntegral(double from, double to, double degrees) {
  constexpr int kPanels = 64;
  const double width = (to - from) / kPanels;
  double sum = 0;
  for (int i = 0; i <= kPanels; ++i) {
    const double weight = i == 0 || i == kPanels ? 1 : 2 + 2 * (i % 2);
    sum += weight * std::pow(std::abs(std::cos(from + i * width)), degrees - 1);
  }
  return sum * width / 3;
}

}  // namespace

double CriticalT(double level, double degrees) {
  // Beyond this angle the density is under exp(-50) of its peak.
  const double end = std::fmin(std::numbers::pi / 2, 10 / std::sqrt(degrees));
  const double tail = level * AngleIntegral(0, end, degrees);
  // The tail is convex in the angle, so Newton's steps rise to it from below.
  double angle = 0;
  for (int i = 0; i < 100; ++i) {
    const double step = (AngleIntegral(angle, end, degrees) - tail) /
                        std::pow(std::cos(angle), degrees - 1);
    angle += step;
    if (step < 1e-6 * (end - angle)) break;
  }
  return std::sqrt(degrees) * std::tan(angle);
}

}  // namespace reflexd
