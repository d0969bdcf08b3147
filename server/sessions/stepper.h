#pragma once

#include <array>
#include <atomic>
#include <memory>

#include "core/base/receiver.h"
#include "server/sessions/exploring_feed.h"
#include "server/sessions/outcome_tally.h"
#include "server/sessions/recorder.h"
#include "server/sessions/session_manager.h"
#include "server/sessions/shadow_feed.h"
#include "server/sessions/step_queue.h"
#include "server/sessions/step_workers.h"

namespace reflexd {

// What the steppers of one server share. It must outlive them.
struct StepperContext {
  const Clock& clock;
  Duration session_ttl;  // Zero for never.
  SessionQuota& quota;
  StepWorkers& workers;
  const std::atomic<bool>& stopped;  // See Dispatcher::Stop.
  SessionSource* source = nullptr;   // Null for a server on its own.
  Duration max_queue_time{};         // Zero for no limit.
  Pacer* pacer = nullptr;            // Null to hold no step.
};

// Takes one model's steps through their stages: scan, queue, admit, run, check,
// observe and commit. Jobs that arrive while it is busy form its next batch;
// nothing waits for a batch to fill. It has no lock of its own. Thread-safe.
class Stepper : public std::enable_shared_from_this<Stepper> {
 public:
  Stepper(ModelSnapshot snapshot, const StepperContext& context);

  Model& model() { return model_; }
  SessionManager& sessions() { return sessions_; }
  Recorder& recorder() { return recorder_; }
  ExploringFeed& exploring_feed() { return exploring_feed_; }
  OutcomeTally& outcome_tally() { return outcome_tally_; }
  ShadowFeed& shadow_feed() { return shadow_feed_; }
  const StepMetrics& metrics() const { return metrics_; }
  bool idle() const { return queue_.idle(); }

  // Calls job.done once, perhaps before it returns. With a `receiver`, jobs
  // that have already arrived there may share its batch.
  void Submit(StepJob& job, Receiver* receiver = nullptr);

  // Exploring sessions that name no version go to this learning version at
  // their next step, or with null leave it. The model's guards must fit it.
  absl::Status SetLearning(VersionPtr version) {
    return model_.SetLearning(std::move(version));
  }

  struct Closed {
    int64_t sessions = 0;  // That were open.
    absl::Status report_error;
  };
  // Closes the rows' sessions, and counts their last reports.
  absl::StatusOr<Closed> Close(const ReportedRows& rows);

 private:
  // Returns whether the pacer has taken the job, to Enqueue it later.
  bool HoldForLearner(StepJob& job);
  // `receiver` is null unless this is its thread.
  void Enqueue(StepJob& job, Receiver* receiver);
  // These three run a batch from its start: on a worker, or on this thread if
  // it should take under `limit` seconds.
  void StartLater(BatchSlot& slot, Receiver& receiver);
  void Start(BatchSlot& slot, const ModelSnapshot& snapshot, double limit);
  void Post(BatchSlot& slot);

  void Admit(BatchSlot& slot, const ModelSnapshot& snapshot);
  void PrepareToExplore(StepJob& job);
  void Run(BatchSlot& slot);
  void Finish(BatchSlot& slot);
  void Observe(StepJob& job);
  void PutBack(absl::Span<StepJob* const> jobs);

  const StepperContext context_;
  Model model_;
  StepQueue queue_;
  SessionManager sessions_;

  StepMetrics metrics_{*model_.snapshot()->violations};
  Recorder recorder_;
  ObservationFeed feed_;
  OutcomeTally outcome_tally_{context_.clock};
  ShadowFeed shadow_feed_;
  ExploringFeed exploring_feed_{context_.pacer};
  const std::array<StepObserver*, 5> observers_{&metrics_, &recorder_, &feed_,
                                                &outcome_tally_, &shadow_feed_};
};

}  // namespace reflexd
