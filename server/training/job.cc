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
#include "server/training/job_record.h"
#include "server/training/publishing.h"

namespace reflexd {
namespace {

constexpr size_t kMaxErrands = 64;
constexpr std::chrono::seconds kCheckpointPeriod(10);
constexpr std::chrono::milliseconds kReportPeriod(100);
// How often other replicas are told of progress.
constexpr std::chrono::seconds kSharingPeriod(1);
constexpr std::chrono::seconds kHandOverPatience(30);

bool IsDue(uint64_t step, uint64_t every) {
  return every != 0 && step % every == 0;
}

uint64_t ValidationPeriod(const api::Job& job) {
  const uint64_t every = job.settings().validate_every();
  const bool has_data = job.progress().has_validation_loss();
  return !has_data ? 0 : every != 0 ? every : job.steps_per_epoch();
}

// The next step after which there is something to do.
uint64_t NextMilestone(const api::Job& job, uint64_t step) {
  uint64_t next = job.total_steps();
  for (const uint64_t every :
       {ValidationPeriod(job), job.settings().checkpoint_every(),
        job.settings().publish().every_steps()}) {
    if (every != 0 && every < next)
      next = std::min(next, (step / every + 1) * every);
  }
  return next;
}

}  // namespace

Job::Job(const TrainingContext& context, stored::Job record)
    : context_(context),
      shared_(context.catalog.store().shared()),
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
  if (!leased_ || run_ == nullptr ||
      announced_at_ - shared_at_ < kSharingPeriod)
    return;
  shared_at_ = announced_at_;
  SaveJob(context_.catalog.store(), record_, nullptr).IgnoreError();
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

void Job::Post(Errand errand) {
  if (const MutexLock lock(mutex_); errands_.size() < kMaxErrands) {
    errands_.push_back(std::move(errand));
    posted_.notify_one();
    if (std::exchange(working_, true)) return;
    if (thread_.joinable()) thread_.join();  // It has left its last lock.
    thread_ = std::thread([this] { Work(); });
    pthread_setname_np(thread_.native_handle(), "reflexd-job");
    return;
  }
  errand.done(absl::ResourceExhaustedError(
      "too many calls are waiting for this job; send fewer at once"));
}

void Job::Work() {
  ThreadPool::SetPriority(ThreadPool::Priority::kBackground);
  while (true) {
    std::optional<Errand> errand;
    bool closing = false;
    {
      const MutexLock lock(mutex_);
      if (errands_.empty() && !closing_ && run_ != nullptr && run_->live()) {
        posted_.wait_for(mutex_, kReportPeriod);
      }
      closing = closing_;
      if (!errands_.empty()) {
        errand = std::move(errands_.front());
        errands_.pop_front();
      } else if (run_ == nullptr) {
        working_ = false;
        return;
      }
    }
    const auto lease =
        leased_ ? shared_->LeaseOf(key_) : SharedStore::Lease::kHeld;
    if (lease != SharedStore::Lease::kHeld || (closing && !errand))
      SetDown(/*save=*/lease != SharedStore::Lease::kNone);
    absl::Status status;
    if (errand) {
      status = closing ? absl::UnavailableError("the server is stopping")
                       : Run(*errand);
    } else if (run_ != nullptr) {
      EndOnError(TrainAWhile()).IgnoreError();
    }
    if (run_ == nullptr) SetDown(/*save=*/false);
    if (errand) errand->done(std::move(status));
  }
}

absl::Status Job::Run(const Errand& errand) {
  if (shared_ != nullptr && !leased_ && !deleted_)
    RETURN_IF_ERROR(TakeOver(errand.urgent));
  return deleted_ ? absl::NotFoundError("the job has been deleted")
                  : errand.work();
}

absl::Status Job::TakeOver(bool urgent) {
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
  const absl::StatusOr<std::string> stored =
      context_.catalog.store().ReadObject(key_);
  deleted_ = absl::IsNotFound(stored.status());
  if (deleted_) return absl::OkStatus();
  RETURN_IF_ERROR(stored.status());
  RETURN_IF_ERROR(ParseRecord(*stored, record_));
  Announce();
  if (record_.job().state() != api::JOB_STATE_RUNNING) return absl::OkStatus();
  const absl::Status status = GoOn();
  // If it has failed instead, the errand finds that out.
  return record_.job().state() == api::JOB_STATE_RUNNING ? status
                                                         : absl::OkStatus();
}

void Job::SetDown(bool save) {
  if (save && run_ != nullptr) EndOnError(LastCheckpoint()).IgnoreError();
  if (run_ != nullptr) {
    Log(LogLevel::kInfo, "job_paused",
        {{"job", key_.id}, {"step", record_.job().checkpoint_step()}});
    run_ = nullptr;
  }
  if (leased_.exchange(false)) shared_->ReturnLease(key_);
}

void Job::Adopt() {
  if (const MutexLock lock(mutex_); working_) return;
  Post({absl::OkStatus, [](const absl::Status&) {}, /*urgent=*/false});
}

absl::Status Job::TrainAWhile() {
  if (!run_->live()) {
    RETURN_IF_ERROR(run_->Train(NextMilestone(record_.job(), run_->steps())));
    return AfterSteps();
  }
  // A live job catches up while it waits for a batch.
  if (record_.job().settings().checkpoint_every() == 0 &&
      Clock().Now() - saved_at_ >= kCheckpointPeriod) {
    RETURN_IF_ERROR(Checkpoint());
  }
  if (report()->progress().step() != run_->steps()) Announce();
  return absl::OkStatus();
}

absl::Status Job::AfterSteps() {
  const api::Job& job = record_.job();
  const uint64_t step = run_->steps();
  if (step == job.total_steps()) return Succeed();
  if (IsDue(step, ValidationPeriod(job))) RETURN_IF_ERROR(run_->Validate());
  const uint64_t every = job.settings().checkpoint_every();
  record_.set_publish_due(IsDue(step, job.settings().publish().every_steps()));
  if (record_.publish_due() ||
      (every != 0 ? IsDue(step, every)
                  : Clock().Now() - saved_at_ >= kCheckpointPeriod)) {
    RETURN_IF_ERROR(Checkpoint());
    RETURN_IF_ERROR(PublishIfDue());
  }
  if (Clock().Now() - announced_at_ >= kReportPeriod) Announce();
  return absl::OkStatus();
}

absl::Status Job::Checkpoint() {
  if (run_->steps() == record_.job().checkpoint_step()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const TrainerState state, run_->Snapshot());
  saved_at_ = Clock().Now();
  return SaveJob(context_.catalog.store(), record_, &state);
}

absl::Status Job::PublishIfDue() {
  if (!record_.publish_due()) return absl::OkStatus();
  const api::PublishPolicy& policy = record_.job().settings().publish();
  const char* reason =
      policy.hold() ? nullptr : ReasonToHold(context_.catalog, record_);
  if (reason != nullptr) {
    AddNotice(*record_.mutable_job(),
              absl::StrFormat("A version was held, not activated, because %s.",
                              reason));
  }
  const ActingAs author(
      {.name = record_.started_by(), .action = record_.job().id()});
  api::PublishJobResponse response;
  RETURN_IF_ERROR(
      Within("cannot publish",
             PublishCheckpoint(context_.catalog, record_,
                               policy.hold() || reason != nullptr,
                               policy.only_if_improved(), response)));
  for (const std::string& notice : response.notices())
    AddNotice(*record_.mutable_job(), notice);
  record_.set_publish_due(false);
  return absl::OkStatus();
}

absl::Status Job::LastCheckpoint() {
  RETURN_IF_ERROR(run_->Flush());
  return Checkpoint();
}

absl::Status Job::Succeed() {
  record_.set_finishing(true);
  RETURN_IF_ERROR(run_->Flush());
  record_.set_publish_due(record_.job().settings().has_publish() &&
                          run_->steps() > 0);
  RETURN_IF_ERROR(Checkpoint());
  RETURN_IF_ERROR(PublishIfDue());
  return Stop(api::JOB_STATE_SUCCEEDED);
}

absl::Status Job::Stop(api::JobState state, absl::string_view error) {
  api::Job& job = *record_.mutable_job();
  run_ = nullptr;
  malloc_trim(0);  // Its threads' arenas would keep the freed data.
  job.set_state(state);
  job.set_error(Printable(error));
  if (state == api::JOB_STATE_DIVERGED &&
      std::ranges::any_of(job.published(), &api::Publication::active)) {
    AddNotice(job,
              absl::StrFormat("Version %d, from before it diverged, was left "
                              "active; `reflexctl activate` rolls back.",
                              record_.expected_version()));
  }
  const absl::Status saved =
      SaveJob(context_.catalog.store(), record_, nullptr);
  if (leased_ && !saved.ok()) {
    // As the store and the other replicas have it.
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
    run_ = nullptr;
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

absl::Status Job::NotRunning(const char* wish) const {
  const api::Job& job = record_.job();
  return absl::FailedPreconditionError(
      absl::StrFormat("job %s is %s, so it cannot %s%s%s", Quote(job.id()),
                      JobStateName(job.state()), wish,
                      job.error().empty() ? "" : ": ", job.error()));
}

absl::Status Job::Begin(std::optional<Graph> graph,
                        const Cancelled& cancelled) {
  const bool fresh = graph.has_value();
  ASSIGN_OR_RETURN(std::unique_ptr<JobRun> run,
                   JobRun::Create(context_, record_, std::move(graph)));
  std::optional<TrainerState> state;
  if (fresh) {
    ASSIGN_OR_RETURN(state, run->Snapshot());
    record_.set_loss_to_beat(record_.job().progress().validation_loss());
  }
  if (cancelled && cancelled()) {
    DropOwnedDatasets();
    return absl::CancelledError("the call was cancelled");
  }
  stored::Job running = record_;
  running.mutable_job()->set_state(api::JOB_STATE_RUNNING);
  running.mutable_job()->clear_error();
  RETURN_IF_ERROR(
      SaveJob(context_.catalog.store(), running, state ? &*state : nullptr));
  record_ = std::move(running);
  const api::Job& job = record_.job();
  run_ = std::move(run);
  saved_at_ = Clock().Now();
  Log(LogLevel::kInfo, "job_started",
      {{"job", job.id()},
       {"model", job.model()},
       {"step", run_->steps()},
       {"device", job.device_description()}});
  Announce();
  return absl::OkStatus();
}

void Job::Start(Graph graph, Cancelled cancelled, Done done) {
  Post({[this, graph = std::move(graph), cancelled = std::move(cancelled)] {
          return Begin(graph, cancelled);
        },
        std::move(done)});
}

absl::Status Job::GoOn() {
  RETURN_IF_ERROR(EndOnError(Begin(std::nullopt, nullptr)));
  // It may have stopped between a checkpoint and what was to follow it.
  const bool finished =
      record_.finishing() ||
      (run_->steps() > 0 && run_->steps() == record_.job().total_steps());
  return EndOnError(finished ? Succeed() : PublishIfDue());
}

void Job::Resume(Done done) {
  const auto resume = [this] {
    const api::JobState state = record_.job().state();
    if (run_ != nullptr) return absl::OkStatus();
    if (state == api::JOB_STATE_SUCCEEDED || state == api::JOB_STATE_DIVERGED)
      return NotRunning("be resumed");
    return GoOn();
  };
  Post({resume, std::move(done)});
}

void Job::Cancel(Done done) {
  const auto cancel = [this] {
    if (record_.job().state() == api::JOB_STATE_CANCELLED)
      return absl::OkStatus();
    if (run_ == nullptr) return NotRunning("be cancelled");
    RETURN_IF_ERROR(EndOnError(LastCheckpoint()));
    return Stop(api::JOB_STATE_CANCELLED);
  };
  Post({cancel, std::move(done)});
}

void Job::Finish(Done done) {
  const auto finish = [this] {
    if (record_.job().state() == api::JOB_STATE_SUCCEEDED)
      return absl::OkStatus();
    return run_ == nullptr ? NotRunning("be finished") : EndOnError(Succeed());
  };
  Post({finish, std::move(done)});
}

void Job::Delete(Done done) {
  const auto remove = [this] {
    if (run_ != nullptr) return NotRunning("be deleted; cancel it first");
    RETURN_IF_ERROR(context_.catalog.store().RemoveObject(key_));
    DropOwnedDatasets();
    deleted_ = true;
    return absl::OkStatus();
  };
  Post({remove, std::move(done)});
}

void Job::Publish(const api::PublishJobRequest& request,
                  api::PublishJobResponse& response, Done done) {
  const auto publish = [&, author = ActingAs::Current()] {
    const ActingAs acting(author);
    if (run_ != nullptr) {
      // If it has diverged, the refusal below says so.
      const absl::Status saved = EndOnError(Checkpoint());
      if (!absl::IsOutOfRange(saved)) RETURN_IF_ERROR(saved);
    }
    RETURN_IF_ERROR(PublishCheckpoint(context_.catalog, record_, request.hold(),
                                      request.only_if_improved(), response));
    Announce();
    return absl::OkStatus();
  };
  Post({publish, std::move(done)});
}

void Job::Feed(absl::Span<const InputTensor> batch,
               api::FeedJobResponse& response, Done done) {
  const auto feed = [this, batch, &response]() -> absl::Status {
    if (run_ == nullptr) return NotRunning("be fed");
    if (!run_->live())
      return absl::FailedPreconditionError(
          "the job trains on a dataset; start one without to feed it");
    std::string digest;
    ASSIGN_OR_RETURN(Dataset data, run_->CheckBatch(batch, digest));
    const uint64_t before = run_->steps();
    const absl::StatusOr<double> loss = run_->Feed(std::move(data), digest);
    RETURN_IF_ERROR(EndOnError(loss.status()));
    response.set_loss(*loss);
    response.set_step(run_->steps());
    return response.step() == before ? absl::OkStatus()
                                     : EndOnError(AfterSteps());
  };
  Post({feed, std::move(done)});
}

}  // namespace reflexd
