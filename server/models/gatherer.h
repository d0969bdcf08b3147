#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/mutex.h"
#include "core/layers/statistics.h"

namespace reflexd {

// Sums up the observations that reach each Standardize node straight from an
// input port. Thread-safe.
class Gatherer {
 public:
  explicit Gatherer(const Graph& graph);

  // Adds row `row` of each port's values.
  void Observe(absl::Span<const float* const> ports, int64_t row);

  // The nodes that it watches, by their numbers in the graph.
  std::vector<size_t> nodes() const;
  // These are unset for any other node.
  std::optional<Moments> Peek(size_t node) const;
  std::optional<Moments> Take(size_t node);
  // For what was taken but could not be used.
  void PutBack(size_t node, const Moments& moments);

 private:
  struct Watch {
    size_t node;
    size_t port;
    int64_t row_size;
    Moments moments;
  };

  mutable Mutex mutex_;
  std::vector<Watch> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
