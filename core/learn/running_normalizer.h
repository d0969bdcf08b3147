#pragma once

#include <cstdint>
#include <vector>

#include "core/layers/statistics.h"
#include "core/learn/numbers.h"

namespace reflexd::learn {

// Learns each feature's mean and deviation, as Stable-Baselines3's VecNormalize
// does. Before it has seen two rows it changes nothing.
class RunningNormalizer {
 public:
  // What Apply clips to, in deviations.
  static constexpr float kClip = 10;

  explicit RunningNormalizer(int64_t features = 0);
  // Goes on from a Standardize node that `statistics` has filled.
  explicit RunningNormalizer(const Node& node);

  // Takes whole rows. They count from the next Refresh on.
  void Add(absl::Span<const float> rows) { moments_.Add(rows); }
  void Refresh();

  // For whole rows. `to` may be `from`.
  void Apply(absl::Span<const float> from, float* to) const;
  // For a Standardize node, which does not clip.
  const Statistics& statistics() const { return statistics_; }

  // Restore includes a Refresh.
  void Save(NumberWriter& writer) const;
  void Restore(NumberReader& reader);

 private:
  Moments moments_;
  Statistics statistics_;
};

}  // namespace reflexd::learn
