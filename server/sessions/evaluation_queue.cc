#include "server/sessions/evaluation_queue.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/base/status.h"
#include "server/sessions/step_workers.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxEvaluationBytes = int64_t{1} << 30;

}  // namespace

EvaluationQueue::EvaluationQueue(int threads, Duration max_queue_time,
                                 const Clock& clock)
    : threads_(threads),
      clock_(clock),
      short_(max_queue_time),
      long_(max_queue_time),
      bytes_(kMaxEvaluationBytes),
      short_workers_("reflexd-eval", threads,
                     ThreadPool::Priority::kBackground),
      long_workers_("reflexd-bulk", threads,
                    ThreadPool::Priority::kBackground) {}

absl::Status EvaluationQueue::Submit(absl::string_view owner,
                                     const Evaluation& evaluation,
                                     TimePoint deadline,
                                     std::function<bool()> run) {
  constexpr int64_t kBytesPerCall = 64 * 1024;
  // Offline work may well keep a few long evaluations waiting.
  constexpr int64_t kCrowdPerThread = 32;

  const double seconds = evaluation.EstimateSeconds();
  if (seconds < kInlineSeconds) {
    run();
    return absl::OkStatus();
  }
  const Duration cost = DurationOf(seconds);
  // One row of a camera policy is still a robot's request.
  const bool long_work =
      seconds > kLongWorkSeconds && ElementCount(evaluation.leading_axes()) > 1;
  const int64_t bytes =
      std::min(evaluation.bytes() + kBytesPerCall, kMaxEvaluationBytes / 2);
  {
    const MutexLock lock(mutex_);
    ShareLedger::Account& account = bytes_.AccountOf(owner);
    if (bytes_.Ask(account, bytes) != ShareLedger::Answer::kGranted) {
      return absl::ResourceExhaustedError(
          "too many evaluations are waiting; send fewer at once");
    }
    SizeClass& own = ClassOf(long_work);
    RETURN_IF_ERROR(
        own.backlog.Judge({.cost = cost,
                           .ahead = own.waiting.CostAhead(owner, cost),
                           .now = clock_.Now(),
                           .deadline = deadline,
                           .threads = threads_,
                           .crowded = own.count > kCrowdPerThread * threads_}));
    bytes_.Add(account, bytes);
    ++own.count;
    own.waiting.PushBack(
        owner, *new Task{{.cost = cost}, &account, bytes, std::move(run)});
  }
  (long_work ? long_workers_ : short_workers_).Post([this, long_work] {
    RunNext(long_work);
  });
  return absl::OkStatus();
}

void EvaluationQueue::RunNext(bool long_work) {
  std::unique_ptr<Task> task;
  {
    const MutexLock lock(mutex_);
    task.reset(&ClassOf(long_work).waiting.Pop(Duration::zero()));
  }
  const TimePoint began = clock_.Now();
  const bool whole = task->run();
  const MutexLock lock(mutex_);
  SizeClass& own = ClassOf(long_work);
  --own.count;
  bytes_.Add(*task->account, -task->bytes);
  if (whole) own.backlog.Learn(task->link.cost, clock_.Now() - began);
}

}  // namespace reflexd
