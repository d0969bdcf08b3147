#pragma once

// Plays a learning algorithm on environments, in one thread and with no server.
// Policies have one input, and their first output is the action. An error ends
// the test.

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/learn/algorithm.h"
#include "tests/support/environments.h"

namespace reflexd::gym {

using EnvironmentMaker = std::function<std::unique_ptr<Environment>()>;

template <typename E, typename... Arguments>
EnvironmentMaker MakerOf(Arguments... arguments) {
  return [=] { return std::make_unique<E>(arguments...); };
}

// Some robots that step together. Their episodes go on from one call to the
// next, so another algorithm can take over midway, as after a restart.
class Playground {
 public:
  // `backend` runs the robots' policy.
  Playground(Backend& backend, const EnvironmentMaker& make, int64_t robots,
             uint64_t seed = 1);

  // Explores for at least `steps` transitions, and runs each round that is due.
  void Train(learn::Algorithm& algorithm, int64_t steps);

  // Makes `policy` the one that Step runs.
  void Follow(const Graph& policy, Acting acting, uint64_t revision = 0);
  // Steps each robot once.
  void Step(absl::FunctionRef<void(const learn::Transition&)> take);

 private:
  struct Robot {
    std::unique_ptr<Environment> environment;
    std::vector<float> state;
    int64_t steps = 0;  // Of this episode.
  };

  Backend& backend_;
  Random random_;
  std::vector<Robot> robots_;
  std::unique_ptr<Executable> executable_;
  std::unique_ptr<Lane> lane_;
  std::vector<Slot> slots_;  // Each robot's state, and then each one's next.
  uint64_t revision_ = 0;
};

// Of episodes without noise.
double MeanReturn(Backend& backend, const Graph& policy,
                  const EnvironmentMaker& make, int64_t episodes = 20,
                  uint64_t seed = 1000);

}  // namespace reflexd::gym
