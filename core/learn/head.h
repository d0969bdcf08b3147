#pragma once

#include <optional>
#include <vector>

#include "core/graph/graph.h"
#include "core/learn/settings.h"

namespace reflexd::learn {

// How a policy ends. Its action is clamp(scale * y + offset, limits) for each
// element, perhaps in another shape, and `kind` says where y comes from. It
// points into the graph.
struct Head {
  enum class Kind {
    kPlain,  // y is `input`: a last dense layer's output, or anything else.
    kSample,
    kTanh,
    kSampleAndSquash,
    kSoftmax,  // Or its logarithm.
    kArgmax,   // Along the last axis.
  };
  Kind kind = Kind::kPlain;
  const Node* layer = nullptr;  // The one that `kind` names, unless kPlain.
  ValueId input = 0;            // That layer's first input.
  ValueId y = 0;
  std::vector<float> scale;
  std::vector<float> offset;
  Bounds limits;

  // The Sample layer that the action depends on in the same step, or null. If
  // it is not `layer`, other layers lie between it and y.
  const Node* sample = nullptr;

  // Whether y is the result of a tanh.
  bool IsSquashed() const;
  // What the action cannot leave, given the limits and any squashing.
  Bounds Range() const;
};

// Refuses a graph that has several Sample layers, or one that the action does
// not depend on.
absl::StatusOr<Head> FindHead(const Graph& graph, size_t action_port);

}  // namespace reflexd::learn
