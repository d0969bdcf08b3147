#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/experience/experience_log.h"
#include "server/rollouts/shadow_runner.h"

namespace reflexd {

// The shadows of all models. Each replica runs them on its own steps, and
// writes its running totals to the experience log. Thread-safe.
class Shadows final : public LogProducer {
 public:
  // A session's state is dropped once it has been idle for `session_ttl`.
  Shadows(Dispatcher& dispatcher, Duration session_ttl);

  // Runs the steps that are waiting. Slow: call it at low priority.
  void CatchUp();
  void Collect(MetricSink& sink) const;

  // Sums up the totals of all replicas.
  absl::Status Report(ExperienceLog& log, const std::string& model,
                      api::ShadowReport& report);

  std::string stream() const override { return "shadow"; }
  StreamBounds BoundsOf(const api::ModelSettings& settings) const override;
  void Flush(Stepper& stepper, const Write& write) override;

 private:
  struct Running {
    ShadowSteps steps;
    std::unique_ptr<ShadowRunner> runner;
    TimePoint next_sweep;
  };

  struct Published {
    stored::ShadowTally tally;
    bool written = false;
  };

  void CatchUp(Stepper& stepper, Running& running)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(running_mutex_);

  Dispatcher& dispatcher_;
  const Duration session_ttl_;

  // Held while shadows run, so the log and the metrics read copies.
  Mutex running_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::map<std::string, Running> running_ ABSL_GUARDED_BY(running_mutex_);
  mutable Mutex mutex_;
  std::map<std::string, Published> published_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
