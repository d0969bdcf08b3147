#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "core/layers/statistics.h"

namespace reflexd {

// Outliers beyond this share of a feature's values are no glitch: its sensor is
// broken, or the statistics do not describe it.
inline constexpr double kRareOutlierShare = 0.05;

// What a fleet has observed, as no one reading or robot can sway it.
struct RobustMoments {
  Moments moments;
  // For each feature, whether its outliers were not rare.
  std::vector<bool> unreliable;
};

// Sums up rows for each robot, without their outliers. Not thread-safe.
class FleetMoments {
 public:
  FleetMoments() = default;
  // `all_features` are those of all of a version's layers, which share one
  // limit on memory.
  FleetMoments(size_t features, size_t all_features);

  // `rows` is a whole number of rows. `statistics` say what an outlier is, and
  // each adds to its feature's entry of `outliers`. It allocates nothing.
  void Add(absl::Span<const float> rows, uint64_t robot,
           const Statistics& statistics, absl::Span<uint64_t> outliers);
  double rows() const { return rows_; }

  // No robot has much more weight than the median one, or strays much further
  // from `statistics`. There must be rows.
  RobustMoments Combine(const Statistics& statistics) const;

 private:
  // Welford's sums, of one feature of one robot.
  struct Sums {
    double count = 0;
    double mean = 0;
    double squares = 0;
  };
  // When there are too many, several share one entry.
  struct Robot {
    uint64_t id = 0;       // Of the first.
    uint64_t sharers = 0;  // A bit for each, by its hash, to count them.
    double rows = 0;
    std::vector<Sums> features;

    double RowsOfEach() const { return rows / std::popcount(sharers); }
  };

  Robot& Find(uint64_t id);

  double rows_ = 0;
  std::vector<Robot> robots_;
};

}  // namespace reflexd
