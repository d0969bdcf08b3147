#include "server/training/job.h"

#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"
#include "server/store/shared_store.h"
#include "server/training/publishing.h"

namespace reflexd {
namespace {

constexpr size_t kMaxWaitingCommands = 64;
constexpr std::chrono::seconds kCheckpointPeriod(10);
constexpr std::chrono::milliseconds kReportPeriod(100);
// How often other replicas are told of progress.
constexpr std::chrono::seconds kSharingPeriod(1);
constexpr std::chrono::seconds kHandOverPatience(30);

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

Job::Job(const TrainingContext& context, LearnerFactory make_learner,
         stored::Job record)
    : context_(context),
      make_learner_(std::move(make_learner)),
      shared_(context.store.shared()),
      key_{kJobKind, record.job().id()},
      record_(std::move(record)),
      report_(std::make_shared<const api::Job>(record_.job())) {}

Job::~Job() {
  std::thread thread;
  {
    const MutexLock lock(mutex_);
    closing_ = true;
    thread = std::move(thread_);
  }
  posted_.notify_one();
  if (thread.joinable()) thread.join();
}

std::shared_ptr<const api::Job> Job::report() const {
  const MutexLock lock(mutex_);
  return report_;
}

void Job::AwaitChange(const std::shared_ptr<const api::Job>& seen,
                      const void* watcher, Watcher wake) {
  if (const MutexLock lock(mutex_); report_ == seen) {
    watchers_[watcher] = std::move(wake);
    return;
  }
  wake();
}

void Job::Interrupt(const void* watcher) {
  Watcher wake;
  if (const MutexLock lock(mutex_); auto waiting = watchers_.extract(watcher)) {
    wake = std::move(waiting.mapped());
  }
  if (wake) wake();
}

void Job::Announce() {
  announced_at_ = Clock().Now();
  SetReport(record_.job());
  if (!leased_ || learner_ == nullptr ||
      announced_at_ - shared_at_ < kSharingPeriod)
    return;
  shared_at_ = announced_at_;
  SaveJob(context_.store, record_).IgnoreError();
}

bool Job::HasNews() const {
  const std::shared_ptr<const api::Job> last = report();
  const api::Job& job = record_.job();
  return job.progress().SerializeAsString() !=
             last->progress().SerializeAsString() ||
         !std::ranges::equal(job.notices(), last->notices());
}

bool Job::Observe(const api::Job& stored) {
  if (leased_) return false;
  SetReport(stored);
  return true;
}

void Job::SetReport(const api::Job& job) {
  auto report = std::make_shared<const api::Job>(job);
  std::map<const void*, Watcher> watchers;
  {
    const MutexLock lock(mutex_);
    report_.swap(report);
    watchers_.swap(watchers);
  }
  for (const auto& [watcher, wake] : watchers) wake();
}

void Job::Enqueue(Command command) {
  if (const MutexLock lock(mutex_); commands_.size() < kMaxWaitingCommands) {
    commands_.push_back(std::move(command));
    posted_.notify_one();
    if (std::exchange(working_, true)) return;
    if (thread_.joinable()) thread_.join();  // It has left its last lock.
    thread_ = std::thread([this] { Work(); });
    pthread_setname_np(thread_.native_handle(), "reflexd-job");
    return;
  }
  command.done(absl::ResourceExhaustedError(
      "too many calls are waiting for this job; send fewer at once"));
}

void Job::Work() {
  ThreadPool::SetPriority(ThreadPool::Priority::kBackground);
  while (true) {
    std::optional<Command> command;
    bool closing = false;
    {
      const MutexLock lock(mutex_);
      if (commands_.empty() && !closing_ && learner_ != nullptr &&
          learner_->waits_for_data()) {
        posted_.wait_for(mutex_, kReportPeriod);
      }
      closing = closing_;
      if (!commands_.empty()) {
        command = std::move(commands_.front());
        commands_.pop_front();
      } else if (learner_ == nullptr) {
        working_ = false;
        return;
      }
    }
    const auto lease =
        leased_ ? shared_->LeaseOf(key_) : SharedStore::Lease::kHeld;
    if (lease != SharedStore::Lease::kHeld || (closing && !command))
      Pause(/*save=*/lease != SharedStore::Lease::kNone);
    absl::Status status;
    if (command) {
      status = closing ? absl::UnavailableError("the server is stopping")
                       : Run(*command);
    } else if (learner_ != nullptr) {
      EndOnError(TrainSlice()).IgnoreError();
    }
    if (learner_ == nullptr) Pause(/*save=*/false);
    if (command) command->done(std::move(status));
  }
}

absl::Status Job::Run(const Command& command) {
  if (shared_ != nullptr && !leased_ && !deleted_)
    RETURN_IF_ERROR(AcquireLease(command.urgent));
  ASSIGN_OR_RETURN(
      const bool applied,
      WasApplied(context_.store, command.request, command.response));
  if (applied) return absl::OkStatus();
  return deleted_ ? absl::NotFoundError("the job has been deleted")
                  : command.work();
}

absl::Status Job::AcquireLease(bool urgent) {
  const TimePoint deadline = Clock().Now() + kHandOverPatience;
  while (true) {
    ASSIGN_OR_RETURN(leased_, shared_->TakeLease(key_, urgent));
    if (leased_) break;
    const MutexLock lock(mutex_);
    if (!urgent || closing_ || Clock().Now() > deadline) {
      return absl::UnavailableError(
          "the replica that runs the job has not handed it over; try again");
    }
    posted_.wait_for(mutex_, kReportPeriod);
  }
  // It is yet to be stored.
  if (record_.job().state() == api::JOB_STATE_UNSPECIFIED)
    return absl::OkStatus();
  const absl::StatusOr<std::string> stored = context_.store.ReadObject(key_);
  deleted_ = absl::IsNotFound(stored.status());
  if (deleted_) return absl::OkStatus();
  RETURN_IF_ERROR(stored.status());
  RETURN_IF_ERROR(ParseRecord(*stored, record_));
  Announce();
  if (record_.job().state() != api::JOB_STATE_RUNNING) return absl::OkStatus();
  const absl::Status status = ResumeFromCheckpoint({});
  // If it has failed instead, the command finds that out.
  return record_.job().state() == api::JOB_STATE_RUNNING ? status
                                                         : absl::OkStatus();
}

void Job::Pause(bool save) {
  if (save && learner_ != nullptr) EndOnError(LastCheckpoint()).IgnoreError();
  if (learner_ != nullptr) {
    Log(LogLevel::kInfo, "job_paused",
        {{"job", key_.id}, {"step", record_.job().checkpoint_step()}});
    learner_ = nullptr;
  }
  if (leased_.exchange(false)) shared_->ReturnLease(key_);
}

void Job::Adopt() {
  if (const MutexLock lock(mutex_); working_) return;
  Enqueue({.work = absl::OkStatus,
           .done = [](const absl::Status&) {},
           .urgent = false});
}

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

void Job::Start(Graph graph, Cancelled cancelled, Done done) {
  Enqueue({[this, graph = std::move(graph), cancelled = std::move(cancelled)] {
             return StartLearner(graph, cancelled);
           },
           std::move(done)});
}

void Job::Resume(RequestKey request, Done done) {
  const auto resume = [this, request] {
    const api::JobState state = record_.job().state();
    if (learner_ != nullptr) return SaveJob(context_.store, record_, request);
    if (state == api::JOB_STATE_SUCCEEDED || state == api::JOB_STATE_DIVERGED)
      return NotRunning("be resumed");
    return ResumeFromCheckpoint(request);
  };
  Enqueue({resume, std::move(done), std::move(request)});
}

void Job::Cancel(RequestKey request, Done done) {
  const auto cancel = [this, request] {
    // It is saved again, since the first attempt may have failed at that.
    if (record_.job().state() == api::JOB_STATE_CANCELLED)
      return SaveJob(context_.store, record_, request);
    if (learner_ == nullptr) return NotRunning("be cancelled");
    // A full disk must not keep a job, and so its dataset, from being removed.
    if (const absl::Status saved = LastCheckpoint();
        absl::IsResourceExhausted(saved)) {
      AddNotice(
          *record_.mutable_job(),
          absl::StrFormat("The steps after step %d were not saved: %s.",
                          record_.job().checkpoint_step(), saved.message()));
    } else {
      RETURN_IF_ERROR(EndOnError(saved));
    }
    return Stop(api::JOB_STATE_CANCELLED, "", request);
  };
  Enqueue({cancel, std::move(done), std::move(request)});
}

void Job::Finish(RequestKey request, Done done) {
  const auto finish = [this, request] {
    if (record_.job().state() == api::JOB_STATE_SUCCEEDED)
      return SaveJob(context_.store, record_, request);
    return learner_ == nullptr ? NotRunning("be finished")
                               : EndOnError(Succeed(request));
  };
  Enqueue({finish, std::move(done), std::move(request)});
}

void Job::Delete(RequestKey request, Done done) {
  const auto remove = [this, request] {
    if (learner_ != nullptr) return NotRunning("be deleted; cancel it first");
    RETURN_IF_ERROR(context_.store.RemoveObject(key_, request.ToReceipt()));
    DropOwnedDatasets();
    deleted_ = true;
    return absl::OkStatus();
  };
  Enqueue({remove, std::move(done), std::move(request)});
}

void Job::Publish(const api::PublishJobRequest& request,
                  api::PublishJobResponse& response, Done done) {
  const auto publish = [&, author = ActingAs::Current()] {
    const ActingAs acting(author);
    if (learner_ != nullptr) {
      // If it has diverged, the refusal below says so.
      const absl::Status saved = EndOnError(Checkpoint());
      if (!absl::IsOutOfRange(saved)) RETURN_IF_ERROR(saved);
    }
    const absl::Status status =
        PublishOnRequest(context_.catalog, context_.store, context_.devices,
                         record_, request, response);
    // The commit may have been made, so the job must be read from the store.
    if (leased_ && absl::IsUnavailable(status)) return EndOnError(status);
    Announce();
    return status;
  };
  Enqueue({publish, std::move(done), RequestKey::Of(request), &response});
}

void Job::Feed(absl::Span<const InputTensor> batch,
               api::FeedJobResponse& response, Done done) {
  const auto feed = [this, batch, &response]() -> absl::Status {
    if (learner_ == nullptr) return NotRunning("be fed");
    ASSIGN_OR_RETURN(const Learner::Update update, learner_->Accept(batch));
    const uint64_t before = learner_->steps();
    const absl::StatusOr<double> loss = update();
    RETURN_IF_ERROR(EndOnError(loss.status()));
    response.set_loss(*loss);
    response.set_step(learner_->steps());
    return response.step() == before ? absl::OkStatus()
                                     : EndOnError(AfterSteps(before));
  };
  Enqueue({feed, std::move(done)});
}

}  // namespace reflexd
