#include "server/training/job.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "server/observe/log.h"
#include "server/store/shared_store.h"

namespace reflexd {
namespace {

constexpr size_t kMaxWaitingCommands = 64;
// How often other replicas are told of progress.
constexpr std::chrono::seconds kSharingPeriod(1);
constexpr std::chrono::seconds kHandOverPatience(30);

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

}  // namespace reflexd
