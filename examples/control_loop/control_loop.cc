// A 50 Hz control loop that never waits for the server beyond its deadline.
// When the policy's action is missing, a simple local controller keeps the
// simulated pole up.
//
//   reflexd --model cartpole=examples/cartpole/policy.json &
//   control_loop
//
// Then freeze, kill or restart the server, and end the loop with Ctrl-C. The
// server's address and credentials come from REFLEXD_SERVER and the like.

#include <reflexd/session.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include "../cartpole/cartpole.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPeriod(1000 / cartpole::kRateHz);
// The rest of the period is for the sensors and the motor.
constexpr auto kBudget = kPeriod / 2;
// The policy's memory skips a missed step. After this many in a row it no
// longer describes the robot.
constexpr int kMissesBeforeReset = 3;

volatile std::sig_atomic_t stop = 0;

double Fallback(const cartpole::CartPole& cart) {
  return std::clamp(
      3 * cart.position + 45 * cart.angle + 5 * cart.velocity + 12 * cart.spin,
      -cartpole::kMaxForce, cartpole::kMaxForce);
}

}  // namespace

int main() {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::signal(SIGINT, [](int) { stop = 1; });

  reflexd::client::ClientOptions options;
  options.connect_timeout = {};  // The robot may be up before the server is.
  const auto client = reflexd::client::Client::Connect(options);
  if (!client.ok()) {
    std::fprintf(stderr, "%s\n", client.status().ToString().c_str());
    return 1;
  }
  reflexd::client::Session policy(*client, "cartpole", "control-loop");

  cartpole::CartPole cart;
  cart.angle = 0.1;
  long ticks = 0;
  long missed = 0;
  int misses_in_a_row = 0;
  for (auto tick = Clock::now(); !stop && cart.pole_is_up(); ++ticks) {
    const float observation[] = {static_cast<float>(cart.position),
                                 static_cast<float>(cart.angle)};
    const auto action = policy.Step(observation, tick + kBudget);
    cart.Advance(action.ok() ? (*action)[0] : Fallback(cart));

    if (action.ok()) {
      if (ticks == 0 || misses_in_a_row >= kMissesBeforeReset) {
        std::printf("tick %ld: policy\n", ticks);
      }
      misses_in_a_row = 0;
    } else {
      ++missed;
      if (++misses_in_a_row == kMissesBeforeReset) {
        std::printf("tick %ld: fallback (%s)\n", ticks,
                    action.status().ToString().c_str());
        policy.Reset();
      }
    }
    // After a stall the clock goes on from now, rather than racing to catch up.
    tick = std::max(tick + kPeriod, Clock::now());
    std::this_thread::sleep_until(tick);
  }
  std::printf("The pole %s after %ld ticks, %ld of them on the fallback.\n",
              cart.pole_is_up() ? "is up" : "fell", ticks, missed);
  return cart.pole_is_up() ? 0 : 1;
}
