#include "server/open_inference/statistics.h"

#include <cmath>

namespace reflexd::open_inference {
namespace {

void SetTotal(int64_t count, Duration time,
              inference::StatisticDuration& total) {
  total.set_count(count);
  total.set_ns(std::chrono::nanoseconds(time).count());
}

}  // namespace

void Statistics::AddSuccess(const VersionPtr& version, const Passage& passage) {
  const TimePoint now = Clock().Now();
  const MutexLock lock(mutex_);
  Totals& totals = TotalsOf(version);
  ++totals.successes;
  totals.rows += passage.rows;
  if (passage.rows > 0) {
    totals.batches += static_cast<double>(passage.rows) /
                      static_cast<double>(passage.batch_rows);
  }
  totals.last = now;
  totals.input += passage.queued - passage.arrived;
  totals.queue += passage.began - passage.queued;
  totals.infer += passage.computed - passage.began;
  totals.output += now - passage.computed;
}

void Statistics::AddFailure(const VersionPtr& version, const Passage& passage) {
  const TimePoint now = Clock().Now();
  const MutexLock lock(mutex_);
  Totals& totals = TotalsOf(version);
  ++totals.failures;
  totals.last = now;
  totals.failed += now - passage.arrived;
}

void Statistics::Describe(const VersionPtr& version,
                          inference::ModelStatistics& message) const {
  Totals totals;
  {
    const MutexLock lock(mutex_);
    const auto found = totals_.find(version);
    if (found != totals_.end()) totals = found->second;
  }
  if (totals.successes + totals.failures > 0) {
    const auto last =
        std::chrono::system_clock::now() - (Clock().Now() - totals.last);
    message.set_last_inference(
        std::chrono::floor<std::chrono::milliseconds>(last.time_since_epoch())
            .count());
  }
  message.set_inference_count(totals.rows);
  message.set_execution_count(std::llround(totals.batches));
  inference::InferStatistics& times = *message.mutable_inference_stats();
  SetTotal(totals.successes,
           totals.input + totals.queue + totals.infer + totals.output,
           *times.mutable_success());
  SetTotal(totals.failures, totals.failed, *times.mutable_fail());
  SetTotal(totals.successes, totals.input, *times.mutable_compute_input());
  SetTotal(totals.successes, totals.queue, *times.mutable_queue());
  SetTotal(totals.successes, totals.infer, *times.mutable_compute_infer());
  SetTotal(totals.successes, totals.output, *times.mutable_compute_output());
}

Statistics::Totals& Statistics::TotalsOf(const VersionPtr& version) {
  const auto found = totals_.find(version);
  if (found != totals_.end()) return found->second;
  std::erase_if(totals_,
                [](const auto& entry) { return entry.first.expired(); });
  return totals_[version];
}

}  // namespace reflexd::open_inference
