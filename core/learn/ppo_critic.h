#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/learn/network.h"
#include "core/learn/port_batch.h"
#include "core/learn/rollout.h"
#include "core/learn/running_normalizer.h"

namespace reflexd::learn {

// A critic has no state. It reads values that the policy computes, so it sees
// what a recurrent policy remembers, and what a convolution has found.
struct CriticDesign {
  Graph graph;
  bool is_kept = false;        // If not, its inputs are normalized for it.
  std::vector<ValueId> shown;  // The values of the policy that it reads.
  bool reads_changes = false;  // Whether Rollout::changes follow those.
  std::vector<std::string> notices;
};

// Takes `kept` if that is a value function that fits the policy.
absl::StatusOr<CriticDesign> DesignCritic(const Graph& policy,
                                          const std::optional<Graph>& kept,
                                          uint64_t seed);

// PPO's value function. Its network gives standardized returns, so rewards may
// have any scale. It must not outlive the backend.
class PpoCritic {
 public:
  static absl::StatusOr<std::unique_ptr<PpoCritic>> Create(
      Backend& backend, const CriticDesign& design,
      const BackpropOptions& options, const OptimizerSettings& adam);

  // For PpoActor::Review to fill, before Prepare.
  Lines& features() { return features_; }
  void Prepare(const Rollout& rollout);

  // Sets the rows' values and advantages, and the targets for Step. With
  // `anew`, it forgets the scale of earlier returns.
  absl::Status Estimate(Rollout& rollout, double gamma, double lambda,
                        bool anew);
  // Returns the mean squared error before the step, in standardized units.
  absl::StatusOr<double> Step(absl::Span<const int32_t> rows,
                              double learning_rate, double clip_norm);

  absl::Status Save(NumberWriter& writer) const;
  absl::Status Restore(NumberReader& reader);
  // Without the features and targets, which take `row_size` floats a row.
  int64_t bytes() const { return bytes_; }
  int64_t row_size() const { return features_.width() + 1; }
  void Reserve(int64_t rows);

 private:
  struct Scale {
    double mean = 0;
    double variance = 1;

    double Deviation() const;
  };

  PpoCritic(const CriticDesign& design, Network network, int64_t capacity);

  absl::StatusOr<std::vector<Tensor>> Run(absl::Span<const int32_t> rows);
  absl::Status Evaluate(Rollout& rollout);

  Network network_;
  const int64_t capacity_;
  const bool is_kept_;
  Lines features_;
  int64_t bytes_ = 0;
  RunningNormalizer normalizer_;
  PortBatch inputs_;
  std::vector<float> targets_;

  // A value is as many deviations from the mean return as the network's output
  // is from its own mean. That converts a kept critic from its trainer's units.
  Scale returns_;
  Scale outputs_;
  int64_t estimates_ = 0;  // How many of them `returns_` averages.
};

}  // namespace reflexd::learn
