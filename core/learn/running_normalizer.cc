#include "core/learn/running_normalizer.h"

#include <algorithm>
#include <cmath>

namespace reflexd::learn {

RunningNormalizer::RunningNormalizer(int64_t features)
    : moments_(features),
      statistics_{.mean = std::vector<float>(features, 0),
                  .precision = std::vector<float>(features, 1),
                  .epsilon = {.of_variance = 1e-8}} {}

RunningNormalizer::RunningNormalizer(const Node& node)
    : RunningNormalizer(std::ssize(node.parameter(Standardize::kMean))) {
  const Statistics present = Statistics::Of(node);
  moments_.count = present.running.rows;
  for (size_t i = 0; moments_.count > 1 && i < present.mean.size(); ++i) {
    moments_.mean[i] = present.Mean(i);
    moments_.squares[i] = std::pow(present.Stddev(i), 2) * (moments_.count - 1);
  }
  Refresh();
}

void RunningNormalizer::Refresh() {
  if (moments_.count < 2) return;
  RunningStatistics& running = statistics_.running;
  running = {.mean = moments_.mean, .rows = moments_.count};
  for (size_t i = 0; i < moments_.mean.size(); ++i) {
    running.stddev.push_back(std::sqrt(moments_.Variance(i)));
    statistics_.mean[i] = static_cast<float>(moments_.mean[i]);
    statistics_.precision[i] = static_cast<float>(
        1 / statistics_.epsilon.Divisor(i, running.stddev[i]));
  }
}

void RunningNormalizer::Apply(absl::Span<const float> from, float* to) const {
  const size_t features = statistics_.mean.size();
  for (size_t first = 0; first < from.size(); first += features) {
    for (size_t i = 0; i < features; ++i) {
      to[first + i] = std::clamp(
          (from[first + i] - statistics_.mean[i]) * statistics_.precision[i],
          -kClip, kClip);
    }
  }
}

void RunningNormalizer::Save(NumberWriter& writer) const {
  writer.Sums(moments_);
}

void RunningNormalizer::Restore(NumberReader& reader) {
  reader.Sums(moments_);
  Refresh();
}

}  // namespace reflexd::learn
