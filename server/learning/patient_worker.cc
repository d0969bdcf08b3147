#include "server/learning/patient_worker.h"

#include <ctime>
#include <future>
#include <memory>

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kJudgingPeriod(200);
constexpr int kStarvedSlowdown = 4;
constexpr std::chrono::seconds kRelief(30);

Duration ThisThreadsTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) +
         std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

absl::Status PatientWorker::Run(const std::function<absl::Status()>& work) {
  const TimePoint start = Clock().Now();
  if (start < starved_until_) return work();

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
  if (waited_for_ > kStarvedSlowdown * worked_) starved_until_ = end + kRelief;
  waited_for_ = worked_ = {};
  return status;
}

}  // namespace reflexd
