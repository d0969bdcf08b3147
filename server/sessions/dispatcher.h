#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/sessions/evaluation_queue.h"
#include "server/sessions/stepper.h"

namespace reflexd {

struct DispatcherOptions {
  int threads = 1;
  SessionLoad session_limit;
  Duration session_ttl{};     // Zero for never.
  Duration max_queue_time{};  // Zero for no limit.
  int64_t max_request_bytes = int64_t{64} << 20;
};

// The served models by name, and the threads that work for them. Thread-safe.
// Destroying it waits for the work that it has accepted.
class Dispatcher {
 public:
  Dispatcher(const DispatcherOptions& options, const Clock& clock);

  // Before the first model. It must outlive the last step.
  void set_source(SessionSource* source) { source_ = source; }
  // Null for a server on its own.
  SessionSource* source() const { return source_; }

  // Of the logged steps that one request may have to carry.
  int64_t max_log_bytes() const {
    return std::min(options_.max_request_bytes / 4, int64_t{2} << 20);
  }

  // Adds the model, or changes it between two batches.
  void Publish(ModelSnapshot snapshot);
  // Its sessions go when the steps in flight have been answered.
  void Remove(const std::string& model);
  absl::StatusOr<std::shared_ptr<Stepper>> Find(absl::string_view model) const;
  absl::Status NoSuchModel(absl::string_view model) const;
  // Sorted by name.
  std::vector<std::shared_ptr<Stepper>> List() const;

  Pacer& pacer() { return pacer_; }
  EvaluationQueue& evaluations() { return evaluations_; }
  // For slow work on sessions, on a thread that no control loop needs.
  void PostChore(std::function<void()> chore);

  // Refuses all further changes to sessions, as UNAVAILABLE, and waits for the
  // steps in flight. After it, sessions can be saved.
  void Stop();

  void Sweep();
  void Collect(MetricSink& sink) const;

 private:
  const Clock& clock_;
  const DispatcherOptions options_;
  SessionQuota quota_;
  SessionSource* source_ = nullptr;
  std::atomic<bool> stopped_ = false;

  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Stepper>, std::less<>> steppers_
      ABSL_GUARDED_BY(mutex_);

  StepWorkers step_workers_;
  EvaluationQueue evaluations_;
  Pacer pacer_;  // After the workers, since it hands them what it has held.
};

}  // namespace reflexd
