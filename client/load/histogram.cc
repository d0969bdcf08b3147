#include "client/load/histogram.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace reflexd {
namespace {

// A bucket is named by a value's leading bits and the number of bits dropped.
constexpr int kKeptBits = 8;
constexpr int kBucketsPerOctave = 1 << (kKeptBits - 1);
constexpr int kBucketCount = (64 - kKeptBits + 1) * kBucketsPerOctave;

int BucketOf(uint64_t value) {
  const int dropped =
      std::max<int>(std::bit_width(value), kKeptBits) - kKeptBits;
  return dropped * kBucketsPerOctave + static_cast<int>(value >> dropped);
}

int64_t LargestIn(int bucket) {
  const int dropped = std::max(bucket / kBucketsPerOctave - 1, 0);
  const uint64_t leading = bucket - dropped * kBucketsPerOctave;
  return static_cast<int64_t>(((leading + 1) << dropped) - 1);
}

}  // namespace

LatencyHistogram::LatencyHistogram() : buckets_(kBucketCount) {}

void LatencyHistogram::Record(std::chrono::nanoseconds latency) {
  ++buckets_[BucketOf(std::max<int64_t>(latency.count(), 0))];
  ++count_;
  max_ = std::max(max_, latency);
}

void LatencyHistogram::Merge(const LatencyHistogram& other) {
  for (int i = 0; i < kBucketCount; ++i) buckets_[i] += other.buckets_[i];
  count_ += other.count_;
  max_ = std::max(max_, other.max_);
}

std::chrono::nanoseconds LatencyHistogram::Quantile(double fraction) const {
  // The margin absorbs rounding: 0.07 * 100 is a little above 7.
  const double rank = std::max(1.0, std::ceil(fraction * count_ - 1e-6));
  int64_t seen = 0;
  for (int i = 0; i < kBucketCount; ++i) {
    seen += buckets_[i];
    if (seen >= rank) {
      return std::min(std::chrono::nanoseconds(LargestIn(i)), max_);
    }
  }
  return max_;
}

}  // namespace reflexd
