#pragma once

// Counting costs a step a few relaxed atomic additions. prometheus-cpp's own
// histograms take a lock, so it is used only to serve a scrape.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "server/observe/clock.h"

namespace reflexd {

class Counter {
 public:
  void Add(int64_t amount = 1) {
    value_.fetch_add(amount, std::memory_order_relaxed);
  }
  int64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<int64_t> value_ = 0;
};

// Counts whole numbers, such as nanoseconds, in fixed buckets.
class Histogram {
 public:
  static Histogram OfDurations() { return {kNanoseconds, 1e9}; }
  static Histogram OfRows() { return {kRows, 1}; }

  void Observe(int64_t value) {
    counts_[std::ranges::lower_bound(bounds_, value) - bounds_.begin()].Add();
    sum_.Add(value);
  }
  void Observe(Duration duration) {
    Observe(std::chrono::nanoseconds(duration).count());
  }

  // The last bucket has no bound. Bounds and the sum are in seconds or rows.
  size_t buckets() const { return bounds_.size() + 1; }
  double bound(size_t bucket) const { return Scaled(bounds_[bucket]); }
  int64_t count(size_t bucket) const { return counts_[bucket].value(); }
  double sum() const { return Scaled(sum_.value()); }

 private:
  static constexpr int64_t kNanoseconds[] = {
      1'000,         2'500,         5'000,      10'000,     25'000,
      50'000,        100'000,       250'000,    500'000,    1'000'000,
      2'500'000,     5'000'000,     10'000'000, 25'000'000, 100'000'000,
      1'000'000'000, 10'000'000'000};
  static constexpr int64_t kRows[] = {1,  2,   4,   8,   16,   32,
                                      64, 128, 256, 512, 1024, 4096};

  Histogram(absl::Span<const int64_t> bounds, double per_unit)
      : bounds_(bounds), per_unit_(per_unit) {}
  double Scaled(int64_t value) const {
    return static_cast<double>(value) / per_unit_;
  }

  absl::Span<const int64_t> bounds_;
  double per_unit_;
  std::array<Counter, std::size(kNanoseconds) + 1> counts_;
  Counter sum_;
};

// Receives the values of one scrape.
class MetricSink {
 public:
  using Labels = std::vector<std::pair<std::string, std::string>>;

  virtual void AddCounter(const char* name, const char* help,
                          const Labels& labels, int64_t value) = 0;
  // A counter of something that is not whole.
  virtual void AddSum(const char* name, const char* help, const Labels& labels,
                      double value) = 0;
  virtual void AddGauge(const char* name, const char* help,
                        const Labels& labels, double value) = 0;
  virtual void AddHistogram(const char* name, const char* help,
                            const Labels& labels, const Histogram& value) = 0;

 protected:
  ~MetricSink() = default;
};

}  // namespace reflexd
