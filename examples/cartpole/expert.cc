#include "examples/cartpole/expert.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "core/base/random.h"
#include "examples/cartpole/cartpole.h"

namespace cartpole {
namespace {

using Vector = std::array<double, 4>;

Vector StateOf(const CartPole& cart) {
  return {cart.position, cart.angle, cart.velocity, cart.spin};
}

double Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// What a small state or force has become after one period, for each unit of it.
Vector Response(const Vector& state, double force) {
  constexpr double kSmall = 1e-6;
  CartPole cart{state[0] * kSmall, state[1] * kSmall, state[2] * kSmall,
                state[3] * kSmall};
  cart.Advance(force * kSmall);
  Vector next = StateOf(cart);
  for (double& value : next) value /= kSmall;
  return next;
}

// The linear-quadratic regulator: force = gain . state.
Vector RegulatorGain() {
  constexpr Vector kStateCost = {2, 4, 0.5, 0.1};
  constexpr double kForceCost = 0.2;
  const Vector push = Response({}, 1);
  std::array<Vector, 4> drift;
  for (int i = 0; i < 4; ++i) {
    Vector unit = {};
    unit[i] = 1;
    drift[i] = Response(unit, 0);
  }
  std::array<Vector, 4> cost = {};
  const auto weigh = [&](const Vector& a, const Vector& b) {
    return Dot(a, {Dot(cost[0], b), Dot(cost[1], b), Dot(cost[2], b),
                   Dot(cost[3], b)});
  };
  Vector gain = {};
  for (int round = 0; round < 2000; ++round) {  // Riccati's recursion.
    for (int i = 0; i < 4; ++i)
      gain[i] = -weigh(push, drift[i]) / (kForceCost + weigh(push, push));
    std::array<Vector, 4> next;
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < 4; ++j) {
        next[i][j] = (i == j ? kStateCost[i] : 0) + weigh(drift[i], drift[j]) +
                     weigh(drift[i], push) * gain[j];
      }
    }
    cost = next;
  }
  return gain;
}

}  // namespace

reflex::v1::UploadDatasetRequest ExpertRuns(int runs, int steps) {
  reflex::v1::UploadDatasetRequest data;
  const auto add_array = [&](const char* name, int width) {
    reflex::v1::Tensor* array = data.add_arrays();
    array->set_name(name);
    for (const int size : {steps, runs, width}) array->add_shape(size);
    return array;
  };
  reflex::v1::Tensor& observations = *add_array("observation", 2);
  reflex::v1::Tensor& forces = *add_array("force", 1);
  reflex::v1::Tensor& mask = *add_array("mask", 1);

  const Vector gain = RegulatorGain();
  reflexd::Random random(1);
  std::vector<CartPole> carts(runs);
  for (CartPole& cart : carts) {
    cart = {random.Uniform(1.5F), random.Uniform(0.2F), random.Uniform(0.2F),
            random.Uniform(0.2F)};
  }
  std::vector<double> shoves(runs);
  for (int step = 0; step < steps; ++step) {
    for (int run = 0; run < runs; ++run) {
      CartPole& cart = carts[run];
      const double force =
          std::clamp(Dot(gain, StateOf(cart)), -kMaxForce, kMaxForce);
      const bool up = cart.pole_is_up() && cart.on_track();
      observations.add_values(static_cast<float>(cart.position));
      observations.add_values(static_cast<float>(cart.angle));
      forces.add_values(static_cast<float>(force));
      mask.add_values(up ? 1 : 0);
      // Shoves and a shaky hand show how to recover from a learner's mistakes.
      if (step % 10 == 0)
        shoves[run] = random.Below(5) == 0 ? random.Uniform(15) : 0;
      if (up) cart.Advance(force + shoves[run] + random.Uniform(3));
    }
  }
  return data;
}

}  // namespace cartpole
