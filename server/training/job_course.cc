// A job's course: starting, training, checkpoints, publishing and stopping.

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/observe/log.h"
#include "server/training/job.h"
#include "server/training/publishing.h"

namespace reflexd {
namespace {

constexpr std::chrono::seconds kCheckpointPeriod(10);

// Whether the steps after `before` have reached a multiple of `every`.
bool IsDue(uint64_t before, uint64_t step, uint64_t every) {
  return every != 0 && step / every > before / every;
}

// The next step after which there is something to do.
uint64_t NextMilestone(const api::Job& job, uint64_t step) {
  uint64_t next = job.total_steps();
  for (const uint64_t every : {job.settings().checkpoint_every(),
                               job.settings().publish().every_steps()}) {
    if (every != 0 && every < next)
      next = std::min(next, (step / every + 1) * every);
  }
  return next;
}

}  // namespace

absl::Status Job::TrainSlice() {
  if (!learner_->waits_for_data()) {
    const uint64_t before = learner_->steps();
    RETURN_IF_ERROR(learner_->Train(NextMilestone(record_.job(), before)));
    return AfterSteps(before);
  }
  // While it waits, it saves and reports the steps that it has taken.
  if (record_.job().settings().checkpoint_every() == 0 &&
      Clock().Now() - saved_at_ >= kCheckpointPeriod) {
    RETURN_IF_ERROR(Checkpoint());
  }
  if (report()->progress().step() != learner_->steps()) Announce();
  return absl::OkStatus();
}

absl::Status Job::AfterSteps(uint64_t before) {
  const uint64_t step = learner_->steps();
  if (step == record_.job().total_steps()) return Succeed();
  const uint64_t every = record_.job().settings().checkpoint_every();
  record_.set_publish_due(
      IsDue(before, step, record_.job().settings().publish().every_steps()));
  if (record_.publish_due() ||
      (every != 0 ? IsDue(before, step, every)
                  : Clock().Now() - saved_at_ >= kCheckpointPeriod)) {
    RETURN_IF_ERROR(Checkpoint());
    RETURN_IF_ERROR(PublishIfDue());
  }
  if (Clock().Now() - announced_at_ >= kReportPeriod && HasNews()) Announce();
  return absl::OkStatus();
}

absl::Status Job::Checkpoint() {
  const uint64_t step = learner_->steps();
  if (step == record_.job().checkpoint_step()) return absl::OkStatus();
  ASSIGN_OR_RETURN(JobCheckpoint checkpoint, learner_->Snapshot());
  checkpoint.record.mutable_job()->set_checkpoint_step(step);
  saved_at_ = Clock().Now();
  ASSIGN_OR_RETURN(record_,
                   SaveCheckpoint(context_.store, std::move(checkpoint)));
  return absl::OkStatus();
}

absl::Status Job::PublishIfDue() {
  if (!record_.publish_due()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string reason_to_hold, learner_->ReasonToHold());
  RETURN_IF_ERROR(
      Within("cannot publish",
             PublishByPolicy(context_.catalog, context_.store, context_.devices,
                             record_, reason_to_hold)));
  record_.set_publish_due(false);
  return absl::OkStatus();
}

absl::Status Job::LastCheckpoint() {
  RETURN_IF_ERROR(learner_->Flush());
  return Checkpoint();
}

absl::Status Job::Succeed(const RequestKey& request) {
  record_.set_finishing(true);
  RETURN_IF_ERROR(learner_->Flush());
  const api::TrainingSettings& settings = record_.job().settings();
  record_.set_publish_due((settings.has_publish() || settings.has_learning()) &&
                          learner_->steps() > 0);
  RETURN_IF_ERROR(Checkpoint());
  RETURN_IF_ERROR(PublishIfDue());
  return Stop(api::JOB_STATE_SUCCEEDED, "", request);
}

absl::Status Job::Stop(api::JobState state, absl::string_view error,
                       const RequestKey& request) {
  api::Job& job = *record_.mutable_job();
  job.set_state(state);  // First, so that the learner knows why it ends.
  learner_ = nullptr;
  malloc_trim(0);  // Its threads' arenas would keep the freed data.
  job.set_error(Printable(error));
  if (state == api::JOB_STATE_DIVERGED &&
      std::ranges::any_of(job.published(), &api::Publication::active)) {
    AddNotice(job,
              absl::StrFormat("Version %d, from before it diverged, was left "
                              "active; `reflexctl activate` rolls back.",
                              record_.expected_version()));
  }
  const absl::Status saved = SaveJob(context_.store, record_, request);
  if (leased_ && !saved.ok()) {
    // The store and the other replicas still have it as running.
    job.set_state(api::JOB_STATE_RUNNING);
    job.clear_error();
    return saved;
  }
  if (saved.ok() &&
      (state == api::JOB_STATE_SUCCEEDED || state == api::JOB_STATE_DIVERGED))
    DropOwnedDatasets();
  Log(error.empty() ? LogLevel::kInfo : LogLevel::kError, "job_stopped",
      {{"job", job.id()},
       {"model", job.model()},
       {"state", JobStateName(state)},
       {"step", job.progress().step()},
       {"error", error}});
  Announce();
  return saved;
}

absl::Status Job::EndOnError(absl::Status status) {
  if (status.ok() || record_.job().state() != api::JOB_STATE_RUNNING)
    return status;
  if (leased_ && (absl::IsUnavailable(status) || absl::IsAborted(status))) {
    // Some replica goes on from the checkpoint, once it can.
    Log(LogLevel::kWarning, "job_interrupted",
        {{"job", key_.id}, {"error", status.message()}});
    learner_ = nullptr;
    return status;
  }
  Stop(absl::IsOutOfRange(status) ? api::JOB_STATE_DIVERGED
                                  : api::JOB_STATE_FAILED,
       status.message())
      .IgnoreError();
  return status;
}

void Job::DropOwnedDatasets() {
  if (!record_.owns_datasets()) return;
  // One that is not there, or that stays, does the job no harm.
  context_.datasets.Remove(record_.job().dataset()).IgnoreError();
  context_.datasets.Remove(record_.job().validation_dataset()).IgnoreError();
}

absl::Status Job::NotRunning(const char* action) const {
  const api::Job& job = record_.job();
  return absl::FailedPreconditionError(
      absl::StrFormat("job %s is %s, so it cannot %s%s%s", Quote(job.id()),
                      JobStateName(job.state()), action,
                      job.error().empty() ? "" : ": ", job.error()));
}

absl::Status Job::StartLearner(Graph policy, const Cancelled& cancelled) {
  ASSIGN_OR_RETURN(
      std::unique_ptr<Learner> learner,
      make_learner_(context_, record_, {std::move(policy), {}, record_}));
  ASSIGN_OR_RETURN(JobCheckpoint first, learner->Snapshot());
  if (cancelled && cancelled()) {
    DropOwnedDatasets();
    return absl::CancelledError("the call was cancelled");
  }
  first.record.set_loss_to_beat(record_.job().progress().validation_loss());
  first.record.mutable_job()->set_state(api::JOB_STATE_RUNNING);
  ASSIGN_OR_RETURN(stored::Job running,
                   SaveCheckpoint(context_.store, std::move(first)));
  const absl::Status status =
      SetRunning(std::move(running), std::move(learner));
  if (!status.ok()) context_.store.RemoveObject(key_, {}).IgnoreError();
  return status;
}

absl::Status Job::RestoreLearner(const RequestKey& request) {
  ASSIGN_OR_RETURN(const JobCheckpoint saved,
                   ReadCheckpoint(context_.store, record_));
  // What was reported after the checkpoint is about to happen again.
  api::Job& job = *record_.mutable_job();
  *job.mutable_progress() = record_.checkpoint_progress();
  job.set_data_sha256(record_.checkpoint_data_sha256());
  while (!job.history().empty() &&
         job.history().rbegin()->step() > job.checkpoint_step()) {
    job.mutable_history()->RemoveLast();
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Learner> learner,
                   make_learner_(context_, record_, saved));
  stored::Job running = record_;
  running.mutable_job()->set_state(api::JOB_STATE_RUNNING);
  running.mutable_job()->clear_error();
  RETURN_IF_ERROR(SaveJob(context_.store, running, request));
  return SetRunning(std::move(running), std::move(learner));
}

absl::Status Job::SetRunning(stored::Job record,
                             std::unique_ptr<Learner> learner) {
  record_ = std::move(record);
  RETURN_IF_ERROR(learner->Begin());
  learner_ = std::move(learner);
  saved_at_ = Clock().Now();
  const api::Job& job = record_.job();
  Log(LogLevel::kInfo, "job_started",
      {{"job", job.id()},
       {"model", job.model()},
       {"step", learner_->steps()},
       {"device", job.device_description()}});
  Announce();
  return absl::OkStatus();
}

absl::Status Job::ResumeFromCheckpoint(const RequestKey& request) {
  RETURN_IF_ERROR(EndOnError(RestoreLearner(request)));
  // It may have stopped between a checkpoint and what was to follow it.
  const uint64_t step = learner_->steps();
  const bool finished =
      record_.finishing() || (step > 0 && step == record_.job().total_steps());
  return EndOnError(finished ? Succeed() : PublishIfDue());
}

}  // namespace reflexd
