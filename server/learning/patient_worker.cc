#include "server/learning/patient_worker.h"

#include <ctime>
#include <future>
#include <memory>

#include "core/base/give_way.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kJudgingPeriod(200);
constexpr int kStarvedSlowdown = 4;
constexpr std::chrono::seconds kRelief(10);
constexpr std::chrono::milliseconds kTrialWork(2);
constexpr std::chrono::milliseconds kTrialPatience(20);

Duration ThisThreadsTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) +
         std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

bool PatientWorker::PassesTrial() {
  const TimePoint deadline = Clock().Now() + kTrialPatience;
  const auto trial = std::make_shared<std::packaged_task<bool()>>([deadline] {
    const Duration enough = ThisThreadsTime() + kTrialWork;
    while (ThisThreadsTime() < enough) {
      if (Clock().Now() > deadline) return false;
      GiveWay();
    }
    return true;
  });
  std::future<bool> result = trial->get_future();
  idle_.Post([trial] { (*trial)(); });
  return result.wait_until(deadline) == std::future_status::ready &&
         result.get();
}

absl::Status PatientWorker::Run(const std::function<absl::Status()>& work) {
  if (!is_trusted_ && Clock().Now() >= next_trial_) {
    is_trusted_ = PassesTrial();
    next_trial_ = Clock().Now() + kRelief;
  }
  if (!is_trusted_) return work();

  const TimePoint start = Clock().Now();
  const auto task = std::make_shared<std::packaged_task<absl::Status()>>([&] {
    const Duration before = ThisThreadsTime();
    absl::Status status = work();
    worked_ += ThisThreadsTime() - before;
    return status;
  });
  std::future<absl::Status> result = task->get_future();
  idle_.Post([task] { (*task)(); });
  absl::Status status = result.get();

  const TimePoint end = Clock().Now();
  waited_for_ += end - start;
  if (waited_for_ < kJudgingPeriod) return status;
  is_trusted_ = waited_for_ <= kStarvedSlowdown * worked_;
  next_trial_ = end + kRelief;
  waited_for_ = worked_ = {};
  return status;
}

}  // namespace reflexd
