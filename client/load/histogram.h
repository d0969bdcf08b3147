#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

namespace reflexd {

// Counts durations in fixed memory, in buckets that are at most 1/128 of their
// value wide. Not thread-safe: keep one for each thread and merge them.
class LatencyHistogram {
 public:
  LatencyHistogram();

  // A negative duration counts as zero.
  void Record(std::chrono::nanoseconds latency);
  void Merge(const LatencyHistogram& other);

  int64_t count() const { return count_; }
  std::chrono::nanoseconds max() const { return max_; }
  // The least duration that `fraction` of the records do not exceed, rounded
  // up by less than 1%. Zero when there are none.
  std::chrono::nanoseconds Quantile(double fraction) const;

 private:
  std::vector<int64_t> buckets_;
  int64_t count_ = 0;
  std::chrono::nanoseconds max_{0};
};

}  // namespace reflexd
