#include "server/sessions/evaluation_queue.h"

#include <utility>

#include "core/base/status.h"
#include "server/sessions/step_workers.h"

namespace reflexd {

absl::Status EvaluationQueue::Submit(const Evaluation& evaluation,
                                     TimePoint deadline,
                                     std::function<bool()> run) {
  constexpr int64_t kMaxBytes = int64_t{1} << 30;
  constexpr int64_t kBytesPerCall = 64 * 1024;
  // Offline work may well keep a few long evaluations waiting.
  constexpr int64_t kCrowdPerThread = 32;

  if (evaluation.EstimateSeconds() < kInlineSeconds) {
    run();
    return absl::OkStatus();
  }
  const Duration cost = DurationOf(evaluation.EstimateSeconds());
  const int64_t bytes = evaluation.bytes() + kBytesPerCall;
  {
    const MutexLock lock(mutex_);
    if (bytes_ >= kMaxBytes) {
      return absl::ResourceExhaustedError(
          "too many evaluations are waiting; send fewer at once");
    }
    RETURN_IF_ERROR(backlog_.Judge({cost, clock_.Now(), deadline, threads_,
                                    count_ > kCrowdPerThread * threads_}));
    backlog_.Add(cost);
    ++count_;
    bytes_ += bytes;
  }
  workers_.Post([this, cost, bytes, run = std::move(run)] {
    const TimePoint began = clock_.Now();
    const bool whole = run();
    const MutexLock lock(mutex_);
    --count_;
    bytes_ -= bytes;
    backlog_.Remove(cost);
    if (whole) backlog_.Learn(cost, clock_.Now() - began);
  });
  return absl::OkStatus();
}

}  // namespace reflexd
