#pragma once

// Learning from rewards. An algorithm alternates between two phases: it takes
// transitions until it has enough, and then it learns from them and has new
// weights. It knows nothing of sessions, clocks or stores.

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/plan/backend.h"

namespace reflexd::learn {

// One step of one robot, and what came of it. Observations hold each input port
// in turn, as the model saw them. It borrows all of its values.
struct Transition {
  uint64_t robot = 0;  // The same for all steps of a session.
  // Whether it is the step after that robot's last transition, in one episode.
  // If not, that episode was cut off there, unless it had ended.
  bool follows = false;
  bool starts_episode = false;
  // Of the weights that acted, which may be unknown or long gone.
  uint64_t revision = 0;
  uint64_t step_key = 0;  // For ops::DrawNoise.
  // The policy's state before the step. It may be empty if the step starts an
  // episode, or follows one of the same revision.
  absl::Span<const float> state;
  absl::Span<const float> observation;
  // At an episode's end, the final observation, or empty if none was reported.
  absl::Span<const float> next_observation;
  absl::Span<const float> action;  // The action port's, as it was executed.
  float reward = 0;
  bool terminated = false;
  bool truncated = false;
  // The robot executed another action than it was sent, as when a person takes
  // over. A guard's clamp is no override, but a part of the robot's world.
  bool overridden = false;
  bool demonstrated = false;  // It comes from a file, and not from the policy.
};

// What is unset has a default that suits the algorithm and the policy.
struct Settings {
  int64_t total_steps = 0;  // Transitions, for schedules and for sizes.
  size_t action_port = 0;   // Among the outputs.
  // Each is empty, or has one entry, or one for each element of the action.
  std::vector<float> action_min;
  std::vector<float> action_max;
  std::vector<float> residual;  // The most that SAC may add to a frozen policy.
  bool discrete = false;
  // Whether the policy's weights were just drawn, so that it may be rebuilt.
  bool untrained = false;
  std::optional<double> gamma;
  std::optional<double> learning_rate;
  std::optional<double> noise;  // The first stddev, in the action's units.
  std::optional<int64_t> batch_size;
  std::optional<int64_t> steps_per_round;  // Transitions between two phases.
  std::optional<int64_t> epochs;           // PPO's, and the next three.
  std::optional<double> gae_lambda;
  std::optional<double> clip_range;
  std::optional<double> entropy_weight;
  std::optional<double> updates_per_step;  // SAC's, and the next.
  std::optional<int64_t> buffer_steps;
  std::set<std::string> frozen;  // As in TrainerSettings.
  std::optional<Graph> critic;   // The one that the policy was trained with.
  uint64_t seed = 0;
  Precision precision = Precision::kFp32;
  int64_t max_bytes = int64_t{1} << 34;  // On the host and on the device.
};

// Of the latest round.
struct Figures {
  int64_t updates = 0;  // Optimizer steps in all.
  int64_t masked = 0;   // Transitions in all that could not be learned from.
  double policy_loss = 0;
  double critic_loss = 0;
  double gradient_norm = 0;
  double learning_rate = 0;
  double entropy = 0;
};

// For one thread at a time, and it must not outlive its backend. The same calls
// give the same bits. OUT_OF_RANGE means that it has diverged, and is of no
// further use; `policy` is then still the last good one.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // What robots should run: with a Sample layer, the squashing and the bounds.
  // From round to round, only its weights and statistics change.
  virtual const Graph& policy() const = 0;
  // It rises by one with each round.
  virtual uint64_t revision() const = 0;

  // It may also be called during a round. What finds no room is masked.
  virtual absl::Status Add(const Transition& transition) = 0;
  // The transitions that it lacks for its next round; 0 if that is due or under
  // way.
  virtual int64_t wanted() const = 0;
  // Works on a round, even one that is not yet due, until that ends or until
  // `stop` says so between two updates. Returns whether it ended.
  virtual absl::StatusOr<bool> Learn(absl::FunctionRef<bool()> stop) = 0;

  // All but `policy` and the transitions, for Start::numbers.
  virtual absl::StatusOr<std::vector<float>> Numbers() = 0;
  // How many of the latest transitions it wants back after a restart, through
  // Restore, which makes no round due.
  virtual int64_t remembers() const { return 0; }
  virtual absl::Status Restore(const Transition& /*transition*/) {
    return absl::OkStatus();
  }

  virtual Figures figures() const = 0;
  // The most memory that it will ever hold, buffers included.
  virtual int64_t bytes() const = 0;
  // For people: what it built, assumed or left unused.
  virtual std::vector<std::string> notices() const = 0;
};

struct Start {
  // A new job's is any policy. A resumed job's is an earlier `policy()`.
  Graph policy;
  std::vector<float> numbers;  // Empty for a new job.
  uint64_t revision = 0;       // What to call these weights.
};

// A policy that cannot be learned with these settings is INVALID_ARGUMENT, with
// a remedy in the words of `reflexctl learn`.
absl::StatusOr<std::unique_ptr<Algorithm>> NewPpo(Backend& backend,
                                                  const Start& start,
                                                  const Settings& settings);
absl::StatusOr<std::unique_ptr<Algorithm>> NewSac(Backend& backend,
                                                  const Start& start,
                                                  const Settings& settings);

}  // namespace reflexd::learn
