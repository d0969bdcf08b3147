#include "server/models/fleet_moments.h"

#include <algorithm>
#include <cmath>

namespace reflexd {
namespace {

constexpr size_t kMaxTrackedRobots = 64;
// Over all robots and layers, so very wide layers track fewer robots.
constexpr size_t kMaxTrackedSums = size_t{1} << 20;
// How far a robot's weight, and its distance from the mean, may exceed the
// median robot's. Among four robots, one can then add under a fifth to a
// stddev.
constexpr double kBeyondMedian = 1.5;
// With fewer rows, a healthy robot may stray that far by chance.
constexpr double kRowsToJudgeRobot = 20;

// The lower of two middle values, so that one robot of two cannot raise it.
double LowerMedian(std::vector<double>& values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

FleetMoments::FleetMoments(size_t features, size_t all_features)
    : robots_(std::clamp<size_t>(kMaxTrackedSums / all_features, 1,
                                 kMaxTrackedRobots),
              Robot{.features = std::vector<Sums>(features)}) {}

FleetMoments::Robot& FleetMoments::Find(uint64_t id) {
  const size_t home = id % robots_.size();
  size_t at = home;
  do {
    Robot& robot = robots_[at];
    if (robot.rows == 0) robot.id = id;
    if (robot.id == id) return robot;
    if (++at == robots_.size()) at = 0;
  } while (at != home);
  return robots_[home];
}

void FleetMoments::Add(absl::Span<const float> rows, uint64_t robot,
                       const Statistics& statistics,
                       absl::Span<uint64_t> outliers) {
  Robot& own = Find(robot);
  own.sharers |= uint64_t{1} << (robot >> 58);
  const size_t features = own.features.size();
  for (size_t first = 0; first < rows.size(); first += features) {
    ++rows_;
    ++own.rows;
    for (size_t i = 0; i < features; ++i) {
      const double value = rows[first + i];
      if (statistics.IsOutlier(i, value)) {
        ++outliers[i];
        continue;
      }
      Sums& sums = own.features[i];
      const double surprise = value - sums.mean;
      sums.mean += surprise / ++sums.count;
      sums.squares += surprise * (value - sums.mean);
    }
  }
}

RobustMoments FleetMoments::Combine(const Statistics& statistics) const {
  std::vector<const Robot*> active;
  std::vector<double> values;
  for (const Robot& robot : robots_) {
    if (robot.rows == 0) continue;
    active.push_back(&robot);
    values.push_back(robot.RowsOfEach());
  }
  const double most_rows = std::ceil(kBeyondMedian * LowerMedian(values));
  const auto weight_of_row = [&](const Robot& robot) {
    return std::min(most_rows / robot.RowsOfEach(), 1.0);
  };
  const size_t features = statistics.mean.size();
  RobustMoments result{Moments(features), std::vector<bool>(features)};
  Moments& moments = result.moments;
  for (const Robot* robot : active)
    moments.count += std::round(robot->rows * weight_of_row(*robot));

  for (size_t i = 0; i < features; ++i) {
    const double center = statistics.mean[i];
    const auto mean_square = [&](const Sums& sums) {
      return sums.squares / sums.count + std::pow(sums.mean - center, 2);
    };
    values.clear();
    for (const Robot* robot : active) {
      if (const Sums& sums = robot->features[i]; sums.count > 0)
        values.push_back(mean_square(sums));
    }
    const double scale = Standardize::Scale(statistics.precision[i]);
    const double largest = kBeyondMedian * kBeyondMedian *
                           std::max(LowerMedian(values), 1 / (scale * scale));

    double weight = 0;
    double offset = 0;
    double square = 0;
    for (const Robot* robot : active) {
      const Sums& sums = robot->features[i];
      if (sums.count == 0) continue;
      const double own = mean_square(sums);
      const double shrink =
          sums.count >= kRowsToJudgeRobot && own > largest ? largest / own : 1;
      const double share = sums.count * weight_of_row(*robot);
      weight += share;
      offset += share * (sums.mean - center) * std::sqrt(shrink);
      square += share * own * shrink;
    }
    result.unreliable[i] = weight < (1 - kRareOutlierShare) * moments.count;
    moments.mean[i] = center;
    if (weight == 0) continue;
    offset /= weight;
    moments.mean[i] += offset;
    moments.squares[i] =
        std::max(square / weight - offset * offset, 0.0) * moments.count;
  }
  return result;
}

}  // namespace reflexd
