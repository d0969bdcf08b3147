#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/train/backprop.h"

namespace reflexd {

// A row's loss is the sum over the trained outputs of PyTorch's mean for each.
struct Loss {
  enum class Kind {
    kMse,
    kHuber,
    // Of logits along the last axis. A final softmax is seen through.
    kCrossEntropy,
    // The last axis holds means, and then as many logs of standard deviations.
    kGaussianNll,
  };
  Kind kind = Kind::kMse;
  double huber_delta = 1;
  std::set<std::string> outputs;  // Empty for all.

  // The outputs that have a target, with its shape for one row. Those of a
  // cross-entropy are probabilities.
  struct Target {
    size_t port;
    std::string name;
    Shape shape;
  };
  absl::StatusOr<std::vector<Target>> TargetsOf(const Graph& graph) const;

  // It asks for the targets as its inputs.
  Objective ObjectiveFor(std::vector<Target> targets) const;
};

}  // namespace reflexd
