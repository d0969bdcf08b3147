#include "server/sessions/exploring_feed.h"

#include <algorithm>

namespace reflexd {

void ExploringFeed::SetRoute(const Route& route) {
  std::unique_ptr<GatheredSteps> untaken;  // Both are freed after the lock.
  std::unique_ptr<GatheredSteps> unlogged;
  {
    const MutexLock lock(mutex_);
    for_learner_.GatherOnly(route.to_learner ? route.version : 0);
    for_log_.GatherOnly(route.to_log ? route.version : 0);
    untaken = for_learner_.Take(Recorder::kStore);
    if (route.version != route_.version)
      unlogged = for_log_.Take(Recorder::kStore);
    route_ = route;
    allowance_ = untaken_ = 0;
    on_ = spent_ = route.version != 0;
  }
  if (pacer_ != nullptr) pacer_->Wake();
}

void ExploringFeed::Allow(int64_t reports) {
  {
    const MutexLock lock(mutex_);
    allowance_ = reports - untaken_;
    const bool spent = on_ && allowance_ <= 0;
    if (!spent_.exchange(spent) || spent) return;
  }
  if (pacer_ != nullptr) pacer_->Wake();
}

bool ExploringFeed::IsFull() const {
  const MutexLock lock(mutex_);
  return spent_ && untaken_ > 0;
}

bool ExploringFeed::Count(absl::Span<const Outcome> outcomes) {
  if (!on_) return false;
  const int64_t reports =
      std::ranges::count(outcomes, route_.version, &Outcome::version);
  untaken_ += reports;
  allowance_ -= reports;
  spent_ = allowance_ <= 0;
  return spent_ && reports > 0;
}

void ExploringFeed::Observe(const StepJob& job) {
  if (!on_) return;
  {
    const MutexLock lock(mutex_);
    for (Recorder* recorder : {&for_learner_, &for_log_}) {
      recorder->ObserveOutcomes(job.outcomes.fresh());
      recorder->Observe(job);
    }
    if (!Count(job.outcomes.fresh())) return;
  }
  filled_.notify_one();
}

void ExploringFeed::ObserveClose(const ReportedRows& rows,
                                 absl::Span<const Outcome> outcomes) {
  if (!on_) return;
  {
    const MutexLock lock(mutex_);
    for (Recorder* recorder : {&for_learner_, &for_log_}) {
      recorder->ObserveOutcomes(outcomes);
      for (const absl::string_view id : rows.sessions)
        recorder->ObserveClose({rows.owner, id}, 0);
    }
    if (!Count(outcomes)) return;
  }
  filled_.notify_one();
}

std::unique_ptr<GatheredSteps> ExploringFeed::TakeForLearner(
    TimePoint deadline) {
  const MutexLock lock(mutex_);
  while (!(spent_ && untaken_ > 0) && Clock().Now() < deadline)
    filled_.wait_until(mutex_, deadline);
  untaken_ = 0;
  return for_learner_.Take(Recorder::kStore);
}

std::unique_ptr<GatheredSteps> ExploringFeed::TakeForLog(Route& route) {
  const MutexLock lock(mutex_);
  route = route_;
  if (!route_.to_learner) untaken_ = 0;
  return for_log_.Take(Recorder::kStore);
}

}  // namespace reflexd
