#include "server/sessions/pacer.h"

#include <algorithm>
#include <utility>

namespace reflexd {

Duration Pacer::LimitFor(Duration time_left) {
  // A little under half, since a timer may be late.
  return std::min<Duration>(time_left / 20 * 9, kLongestHold);
}

Pacer::Pacer() {
  thread_.Post([this] { Run(); });
}

bool Pacer::Hold(const std::atomic<bool>& busy, Duration limit,
                 std::function<void()> go_on) {
  const TimePoint until = Clock().Now() + limit;
  const MutexLock lock(mutex_);
  if (!busy || stopping_ || limit <= Duration::zero()) return false;
  held_.push_back({&busy, until, std::move(go_on)});
  if (until < wakes_at_) changed_.notify_all();
  return true;
}

void Pacer::Wake() {
  if (const MutexLock lock(mutex_); held_.empty()) return;
  changed_.notify_all();
}

void Pacer::Stop() {
  const MutexLock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  while (!stopped_) changed_.wait(mutex_);
}

void Pacer::Run() {
  std::vector<std::function<void()>> due;
  while (true) {
    for (const auto& go_on : due) go_on();
    due.clear();

    const MutexLock lock(mutex_);
    const TimePoint now = Clock().Now();
    TimePoint next = kNever;
    std::vector<Held> waiting;
    for (Held& step : held_) {
      if (stopping_ || !*step.busy || step.until <= now) {
        due.push_back(std::move(step.go_on));
      } else {
        next = std::min(next, step.until);
        waiting.push_back(std::move(step));
      }
    }
    held_ = std::move(waiting);
    wakes_at_ = next;
    if (!due.empty()) continue;
    if (stopping_) {
      stopped_ = true;
      return changed_.notify_all();
    }
    if (next == kNever) {
      changed_.wait(mutex_);
    } else {
      changed_.wait_until(mutex_, next);
    }
  }
}

}  // namespace reflexd
