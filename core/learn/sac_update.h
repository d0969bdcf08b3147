#pragma once

// SAC's arithmetic. The networks run on the device, and the few numbers of each
// row that lie between them on the host.

#include <cstdint>
#include <vector>

#include "core/learn/network.h"
#include "core/learn/replay_buffer.h"
#include "core/learn/running_normalizer.h"
#include "core/learn/sac_parts.h"

namespace reflexd::learn::sac {

// The weight of the entropy. Adam trains its logarithm.
struct Temperature {
  double log_value = 0;
  double mean = 0;
  double square = 0;
  double steps = 0;

  void Step(double gradient, double learning_rate);
};

// How the critics see the world.
struct CriticUnits {
  const RunningNormalizer* normalizer = nullptr;  // Of the features, or null.
  double per_reward = 1;
  double per_temperature = 1;
};

struct ActorStep {
  double learning_rate = 0;
  double temperature_rate = 0;
  double target_entropy = 0;
  // Pulls the means toward the batch's actions, in proportion to the critics'
  // pull. Against that pull, a mean gets 1 / anchor away from them.
  double anchor = 0;
  bool anchors_only_shown_rows = false;
};

// A batch's actions are in the critics' units. `noise` is standard normal, and
// has a value for each of them.
class Networks {
 public:
  // The critics have target weights and input gradients.
  Networks(Network actor, Network critics, ActionSpace actions)
      : actor_(std::move(actor)),
        critics_(std::move(critics)),
        actions_(std::move(actions)) {}

  absl::Status UpdateCritics(const ReplayBatch& batch,
                             absl::Span<const float> noise,
                             const CriticUnits& units, double learning_rate);
  // And the temperature.
  absl::Status UpdateActor(const ReplayBatch& batch,
                           absl::Span<const float> noise,
                           const CriticUnits& units, const ActorStep& step);
  // The policy's entropy at the batch's observations. OUT_OF_RANGE if its
  // actions there are not finite.
  absl::StatusOr<double> Entropy(const ReplayBatch& batch,
                                 absl::Span<const float> noise);

  // All but the actor's weights.
  absl::Status Save(NumberWriter& writer) const;
  absl::Status Restore(NumberReader& reader);

  Network& actor() { return actor_; }
  Network& critics() { return critics_; }
  Temperature& temperature() { return temperature_; }
  // The losses, the norm and the entropy of the latest updates.
  const Figures& figures() const { return figures_; }

 private:
  // One element of a sampled action.
  struct Drawn {
    float mean;
    float deviation;  // From the mean, before squashing.
    float sampled;    // After squashing.
    // Which bound clipped it: -1, 1, or 0 for neither.
    float clipped;
    bool stddev_is_free;  // Whether its logarithm is within its limits.
  };

  // Sets `drawn_`, `sampled_actions_` and `log_probabilities_`.
  absl::Status Act(const Tensor& features, absl::Span<const float> noise);
  // Returns [1, rows, critics].
  absl::StatusOr<Tensor> QValues(const Tensor& features,
                                 absl::Span<const float> actions,
                                 const CriticUnits& units, bool by_targets);
  std::vector<Tensor> ActorGradients(const ReplayBatch& batch,
                                     const Tensor& critic_gradients,
                                     double alpha, const ActorStep& step) const;

  Network actor_;
  Network critics_;
  ActionSpace actions_;
  Temperature temperature_;
  Figures figures_;

  std::vector<Drawn> drawn_;
  std::vector<float> sampled_actions_;
  std::vector<float> log_probabilities_;
  Tensor critic_input_;
};

}  // namespace reflexd::learn::sac
