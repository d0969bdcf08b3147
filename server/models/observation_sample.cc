#include "server/models/observation_sample.h"

#include <algorithm>
#include <numeric>

namespace reflexd {
namespace {

constexpr int64_t kSampledRows = 512;
constexpr int64_t kSampledRunLength = 32;
// Of the inputs and the outputs that a trial makes of them: 32 MiB.
constexpr int64_t kMaxSampledFloats = int64_t{1} << 23;
// A large model gets fewer rows, so that a trial stays quick.
constexpr int64_t kMaxSampledWork = int64_t{1} << 31;
constexpr int64_t kLeastRowsForWork = 8;
// One row in this many enters a full sample.
constexpr int64_t kSamplingInterval = 32;
constexpr int64_t kEagerSamplingInterval = 4;
// A robot that has not stepped for this long gives up its unfinished run.
constexpr std::chrono::seconds kFollowerPatience(2);

}  // namespace

int64_t Observations::rows() const {
  return std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
}

ObservationSample::ObservationSample(const Plan& plan, bool wanted)
    : plan_(plan), row_size_(plan.input_size()) {
  if (!wanted) return;
  const bool recurrent = plan.state_size() > 0;
  const int64_t rows = std::min(
      {recurrent ? kRuns * kSampledRunLength : kSampledRows,
       kMaxSampledFloats / (row_size_ + plan.output_size()),
       std::max(kMaxSampledWork / (plan.work_per_row + 1), kLeastRowsForWork)});
  if (recurrent) length_ = std::clamp<int64_t>(rows / 2, 1, kSampledRunLength);
  capacity_ = rows / length_;
  const MutexLock lock(mutex_);
  runs_.resize(capacity_);
  // Left uninitialized, so that a version that never runs takes no memory.
  values_.reset(new float[capacity_ * length_ * row_size_]);
  SetOdds();
}

void ObservationSample::set_eager(bool eager) {
  const MutexLock lock(mutex_);
  eager_ = eager;
  SetOdds();
}

void ObservationSample::SetOdds() {
  const int64_t interval =
      runs_begun_ < capacity_
          ? 1
          : length_ * (eager_ ? kEagerSamplingInterval : kSamplingInterval);
  odds_.store((uint64_t{1} << 32) / interval, std::memory_order_relaxed);
}

void ObservationSample::Keep(absl::Span<const InputValues> ports, int64_t row,
                             uint64_t robot, bool started) {
  const MutexLock lock(mutex_);
  const int64_t index = RunFor(robot, started);
  if (index < 0) return;
  Run& run = runs_[index];
  float* to = &values_[(index * length_ + run.length) * row_size_];
  for (size_t port = 0; port < plan_.inputs.size(); ++port)
    to = ports[port].row(row, plan_.inputs[port].size).CopyTo(to);
  if (++run.length == length_) StopFollowing(run);
}

int64_t ObservationSample::RunFor(uint64_t robot, bool started) {
  const int64_t oldest = runs_begun_ % capacity_;
  if (length_ > 1) {
    const TimePoint now = Clock().Now();
    const auto is_growing = [&](const Run& run) {
      return run.follower >= 0 && now - run.extended < kFollowerPatience;
    };
    const auto follower = static_cast<int64_t>(robot % kRuns);
    if (const uint64_t followed = followed_[follower]; followed != 0) {
      Run& run = runs_[run_of_follower_[follower]];
      const bool same = followed == (robot | 1);
      if (same && !started) {
        run.extended = now;
        return run_of_follower_[follower];
      }
      if (!same && is_growing(run)) return -1;
      StopFollowing(run);
      // Otherwise a robot with short episodes would be followed for ever.
      if (same && runs_begun_ >= capacity_) return -1;
    }
    if (is_growing(runs_[oldest])) return -1;
    StopFollowing(runs_[oldest]);
    runs_[oldest].follower = follower;
    runs_[oldest].extended = now;
    run_of_follower_[follower] = oldest;
    followed_[follower] = robot | 1;
  }
  runs_[oldest].length = 0;
  if (++runs_begun_ == capacity_) SetOdds();
  return oldest;
}

void ObservationSample::StopFollowing(Run& run) {
  if (run.follower >= 0) followed_[run.follower] = 0;
  run.follower = -1;
}

Observations ObservationSample::Read() const {
  // One run at a time, so that no step waits for a copy of the whole sample.
  std::vector<std::vector<float>> runs;
  Observations sample;
  for (int64_t index = 0; index < capacity_; ++index) {
    const MutexLock lock(mutex_);
    const int64_t length = runs_[index].length;
    if (length == 0) break;
    const float* values = &values_[index * length_ * row_size_];
    runs.emplace_back(values, values + length * row_size_);
    sample.lengths.push_back(length);
    sample.steps = std::max(sample.steps, length);
  }
  int64_t offset = 0;
  for (const PlannedPort& port : plan_.inputs) {
    std::vector<float>& values = sample.ports.emplace_back();
    for (int64_t step = 0; step < sample.steps; ++step) {
      for (size_t run = 0; run < runs.size(); ++run) {
        const int64_t row = std::min(step, sample.lengths[run] - 1);
        const float* from = &runs[run][row * row_size_ + offset];
        values.insert(values.end(), from, from + port.size);
      }
    }
    offset += port.size;
  }
  return sample;
}

}  // namespace reflexd
