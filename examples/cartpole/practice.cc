#include "examples/cartpole/practice.h"

#include <random>
#include <vector>

#include "core/base/status.h"
#include "examples/cartpole/cartpole.h"
#include "reflexd/session.h"

namespace cartpole {
namespace {

constexpr size_t kCarts = 64;
constexpr int kEpisodeSteps = 10 * kRateHz;

// One episode after another, each from a random start and with random shoves.
class Trial {
 public:
  explicit Trial(size_t seed) : random_(seed) { Restart(); }

  void Restart() {
    cart_ = {.position = Within(1), .angle = Within(0.15)};
    steps_ = 0;
  }

  // Returns the reward, which is highest with the pole upright in the middle.
  float Advance(double force) {
    if (steps_ % kShoveInterval == kRateHz) shove_ = Within(kMaxForce);
    if (steps_ % kShoveInterval == kRateHz + kRateHz / 5) shove_ = 0;
    cart_.Advance(force + (steps_++ < kRateHz ? 0 : shove_));
    const double stray = cart_.position / kTrackLimit;
    const double lean = cart_.angle / kAngleLimit;
    return static_cast<float>(1 - (stray * stray + lean * lean) / 2);
  }

  void Observe(float* row) const {
    row[0] = static_cast<float>(cart_.position);
    row[1] = static_cast<float>(cart_.angle);
  }
  bool has_fallen() const { return !cart_.pole_is_up() || !cart_.on_track(); }
  bool is_over() const { return steps_ == kEpisodeSteps; }

 private:
  static constexpr int kShoveInterval = 2 * kRateHz;

  double Within(double limit) {
    return std::uniform_real_distribution(-limit, limit)(random_);
  }

  std::mt19937 random_;
  CartPole cart_;
  double shove_ = 0;
  int steps_ = 0;
};

}  // namespace

absl::Status Practise(const reflexd::client::Client& client,
                      const std::string& model, const std::atomic<bool>& stop) {
  std::vector<Trial> trials;
  std::vector<std::string> ids;
  for (size_t i = 0; i < kCarts; ++i) {
    trials.emplace_back(i);
    ids.push_back("trial-" + std::to_string(i));
  }
  reflexd::client::VectorSession policy(client, model, ids,
                                        {.timeout = std::chrono::minutes(1),
                                         .explore = true,
                                         .simulated = true,
                                         .seed = 1});

  std::vector<float> seen(2 * kCarts);
  std::vector<float> rewards(kCarts);
  std::vector<uint8_t> fallen(kCarts);
  std::vector<uint8_t> over(kCarts);
  while (!stop) {
    for (size_t i = 0; i < kCarts; ++i) {
      if (fallen[i] != 0 || over[i] != 0) trials[i].Restart();
      trials[i].Observe(&seen[2 * i]);
    }
    ASSIGN_OR_RETURN(const auto forces, policy.Step(seen));
    for (size_t i = 0; i < kCarts; ++i) {
      rewards[i] = trials[i].Advance(forces[i]);
      fallen[i] = static_cast<uint8_t>(trials[i].has_fallen());
      over[i] = static_cast<uint8_t>(trials[i].is_over());
      trials[i].Observe(&seen[2 * i]);
    }
    RETURN_IF_ERROR(policy.Report({.rewards = rewards,
                                   .terminated = fallen,
                                   .truncated = over,
                                   .final_observations = {{.values = seen}}}));
  }
  return policy.Close();
}

}  // namespace cartpole
