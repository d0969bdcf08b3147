#pragma once

#include <cmath>

namespace cartpole {

// Units are SI.
inline constexpr int kRateHz = 50;
inline constexpr double kPeriod = 1.0 / kRateHz;
inline constexpr double kGravity = 9.81;
inline constexpr double kCartMass = 1.0;
inline constexpr double kPoleMass = 0.1;
inline constexpr double kPoleHalfLength = 0.5;
inline constexpr double kMaxForce = 20.0;
inline constexpr double kTrackLimit = 2.4;
inline constexpr double kAngleLimit = 0.8;

// A rod hinged on a cart, without friction. Right is positive.
struct CartPole {
  double position = 0;
  double angle = 0;  // From upright.
  double velocity = 0;
  double spin = 0;

  bool pole_is_up() const { return std::abs(angle) < kAngleLimit; }
  bool on_track() const { return std::abs(position) < kTrackLimit; }

  // One period with `force` on the cart.
  void Advance(double force) {
    constexpr double kMass = kCartMass + kPoleMass;
    constexpr double kMoment = kPoleMass * kPoleHalfLength;
    const double sin = std::sin(angle);
    const double cos = std::cos(angle);
    const double drive = (force + kMoment * spin * spin * sin) / kMass;
    const double spin_rate =
        (kGravity * sin - cos * drive) /
        (kPoleHalfLength * (4.0 / 3 - kPoleMass * cos * cos / kMass));
    velocity += kPeriod * (drive - kMoment * spin_rate * cos / kMass);
    spin += kPeriod * spin_rate;
    position += kPeriod * velocity;
    angle += kPeriod * spin;
  }
};

}  // namespace cartpole
