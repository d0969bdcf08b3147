#pragma once

// Gymnasium's CartPole-v1 and Pendulum-v1, for tests and benchmarks that learn
// from rewards. Only their random starts differ from Gymnasium's.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

#include "absl/types/span.h"
#include "core/base/random.h"

namespace reflexd::gym {

struct Outcome {
  float reward = 0;
  bool terminated = false;
  bool truncated = false;
};

// Reset it before the first step, and after an episode's end.
class Environment {
 public:
  virtual ~Environment() = default;

  virtual void Reset(Random& random) = 0;
  virtual Outcome Step(absl::Span<const float> action) = 0;
  virtual std::vector<float> Observe() const = 0;
};

// Action 1 pushes the cart to the right, and 0 to the left. The best return
// is 500.
class CartPole final : public Environment {
 public:
  // Without velocities it shows two numbers, and a policy needs a memory.
  explicit CartPole(bool shows_velocities = true)
      : shows_velocities_(shows_velocities) {}

  void Reset(Random& random) override {
    for (double* x : {&position_, &velocity_, &angle_, &spin_})
      *x = random.Uniform(0.05F);
    steps_ = 0;
  }

  Outcome Step(absl::Span<const float> action) override {
    constexpr double kPeriod = 0.02;
    constexpr double kPoleMass = 0.1;
    constexpr double kMass = 1 + kPoleMass;
    constexpr double kHalfLength = 0.5;
    constexpr double kMoment = kPoleMass * kHalfLength;
    const double force = action[0] > 0.5F ? 10 : -10;
    const double sin = std::sin(angle_);
    const double cos = std::cos(angle_);
    const double drive = (force + kMoment * spin_ * spin_ * sin) / kMass;
    const double spin_rate =
        (9.8 * sin - cos * drive) /
        (kHalfLength * (4.0 / 3 - kPoleMass * cos * cos / kMass));
    position_ += kPeriod * velocity_;
    velocity_ += kPeriod * (drive - kMoment * spin_rate * cos / kMass);
    angle_ += kPeriod * spin_;
    spin_ += kPeriod * spin_rate;
    return {.reward = 1,
            .terminated = std::abs(position_) > 2.4 ||
                          std::abs(angle_) > std::numbers::pi / 15,
            .truncated = ++steps_ >= 500};
  }

  std::vector<float> Observe() const override {
    const auto narrow = [](double x) { return static_cast<float>(x); };
    if (!shows_velocities_) return {narrow(position_), narrow(angle_)};
    return {narrow(position_), narrow(velocity_), narrow(angle_),
            narrow(spin_)};
  }

 private:
  bool shows_velocities_;
  double position_ = 0;
  double velocity_ = 0;
  double angle_ = 0;
  double spin_ = 0;
  int64_t steps_ = 0;
};

// The action is a torque within ±2. A good policy's mean return is about -150.
class Pendulum final : public Environment {
 public:
  static constexpr float kMaxTorque = 2;

  explicit Pendulum(double gravity = 10, double mass = 1)
      : gravity_(gravity), mass_(mass) {}

  void Reset(Random& random) override {
    angle_ = std::numbers::pi * random.Uniform(1);
    spin_ = random.Uniform(1);
    steps_ = 0;
  }

  Outcome Step(absl::Span<const float> action) override {
    constexpr double kPeriod = 0.05;
    const double torque = std::clamp(action[0], -kMaxTorque, kMaxTorque);
    const double tilt = std::remainder(angle_, 2 * std::numbers::pi);
    const double cost =
        tilt * tilt + 0.1 * spin_ * spin_ + 0.001 * torque * torque;
    spin_ += kPeriod * (1.5 * gravity_ * std::sin(angle_) + 3 * torque / mass_);
    spin_ = std::clamp(spin_, -8.0, 8.0);
    angle_ += kPeriod * spin_;
    return {.reward = static_cast<float>(-cost), .truncated = ++steps_ >= 200};
  }

  std::vector<float> Observe() const override {
    return {static_cast<float>(std::cos(angle_)),
            static_cast<float>(std::sin(angle_)), static_cast<float>(spin_)};
  }

 private:
  double gravity_;
  double mass_;
  double angle_ = 0;  // From upright.
  double spin_ = 0;
  int64_t steps_ = 0;
};

}  // namespace reflexd::gym
