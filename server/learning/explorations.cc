#include "server/learning/explorations.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/base/status.h"
#include "core/formats/native.h"
#include "reflex/stored/experience.pb.h"
#include "server/lifecycle/settings.h"
#include "server/observe/log.h"
#include "server/store/shared_store.h"

namespace reflexd {
namespace {

// While a simulator waits for weights, and for this long after.
constexpr std::chrono::milliseconds kEagerFollowingPeriod(2);
constexpr std::chrono::seconds kEagerness(1);

void RouteToLog(const Explorations::Place& place) {
  place.stepper->exploring_feed().SetRoute(
      {.version = place.version->number(), .to_log = true});
}

}  // namespace

absl::StatusOr<VersionPtr> Explorations::Load(const api::Job& job, Graph policy,
                                              uint64_t revision) const {
  const auto model = catalog_.StateOrBlank(job.model());
  ASSIGN_OR_RETURN(const PlacementOptions placement,
                   PlacementOf(model->record.settings()));
  return Version::LoadForLearning(std::move(policy), revision, job.id(),
                                  devices_, placement);
}

Explorations::Entry* Explorations::EntryOf(const api::Job& job) {
  const auto found = entries_.find(job.model());
  if (found == entries_.end() || found->second.job != job.id()) return nullptr;
  const auto served = dispatcher_.Find(job.model()).value_or(nullptr);
  return found->second.place.stepper == served ? &found->second : nullptr;
}

absl::Status Explorations::Open(const api::Job& job, VersionPtr version) {
  ASSIGN_OR_RETURN(auto stepper, dispatcher_.Find(job.model()));
  RETURN_IF_ERROR(stepper->SetLearning(version));
  entries_[job.model()] = {job.id(), {std::move(version), std::move(stepper)}};
  return absl::OkStatus();
}

void Explorations::Close(const std::string& model) {
  const auto entry = entries_.extract(model);
  if (!entry) return;
  Stepper& stepper = *entry.mapped().place.stepper;
  // In this order, so that a step that was held runs on the active version.
  stepper.SetLearning(nullptr).IgnoreError();
  stepper.exploring_feed().SetRoute({});
}

void Explorations::DiscardLogIfOver(const api::Job& job) {
  if (job.state() == api::JOB_STATE_SUCCEEDED ||
      job.state() == api::JOB_STATE_DIVERGED)
    log_.Discard(job.model(), kExplorationStream);
}

absl::StatusOr<Explorations::Place> Explorations::Lead(const api::Job& job,
                                                       VersionPtr loaded,
                                                       bool to_log) {
  const ExploringFeed::Route route{loaded->number(), true, to_log};
  const MutexLock lock(mutex_);
  if (const Entry* const followed = EntryOf(job)) {
    const RevisionPtr weights = loaded->revision();
    RETURN_IF_ERROR(
        followed->place.version->SetWeights(weights->graph, weights->number));
  } else {
    RETURN_IF_ERROR(Open(job, std::move(loaded)));
  }
  Entry& entry = entries_[job.model()];
  entry.is_led = true;
  entry.place.stepper->exploring_feed().SetRoute(route);
  return entry.place;
}

void Explorations::StopLeading(const api::Job& job) {
  const bool is_shared = store_.shared() != nullptr;
  const bool is_running = job.state() == api::JOB_STATE_RUNNING;
  // First, so that Follow cannot bring them back. If they stay, the model's
  // next job replaces them.
  if (is_shared && !is_running)
    store_.RemoveObject({kSharedWeightsKind, job.model()}, {}).IgnoreError();
  {
    const MutexLock lock(mutex_);
    const auto found = entries_.find(job.model());
    if (found == entries_.end() || found->second.job != job.id()) return;
    if (is_shared && is_running) {
      found->second.is_led = false;
      return RouteToLog(found->second.place);
    }
    Close(job.model());
  }
  DiscardLogIfOver(job);
}

std::vector<const api::Job*> Explorations::JobsToFollow(
    absl::Span<const std::shared_ptr<const api::Job>> jobs) {
  std::vector<const api::Job*> followed;
  const MutexLock lock(mutex_);
  for (const auto& job : jobs) {
    if (job->exploring_version() == 0) continue;
    const auto found = entries_.find(job->model());
    if (found != entries_.end() && found->second.is_led) continue;
    if (job->state() == api::JOB_STATE_RUNNING) followed.push_back(job.get());
  }
  std::vector<std::string> ended;
  for (const auto& [model, entry] : entries_) {
    if (!entry.is_led &&
        std::ranges::count(followed, entry.job, &api::Job::id) == 0)
      ended.push_back(model);
  }
  for (const std::string& model : ended) {
    // The leader's discarding has missed what this replica wrote after it.
    const auto last =
        std::ranges::find_if(jobs.rbegin(), jobs.rend(), [&](const auto& job) {
          return job->exploring_version() != 0 && job->model() == model;
        });
    if (last != jobs.rend()) DiscardLogIfOver(**last);
    Close(model);
  }
  return followed;
}

absl::Status Explorations::TakeWeights(const api::Job& job, int64_t stamp) {
  if (const MutexLock lock(mutex_); const Entry* const entry = EntryOf(job)) {
    if (entry->stamp == stamp) return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string bytes,
                   store_.ReadObject({kSharedWeightsKind, job.model()}));
  stored::SharedWeights shared;
  RETURN_IF_ERROR(ParseRecord(bytes, shared));
  if (shared.job() != job.id()) return absl::OkStatus();
  ASSIGN_OR_RETURN(Checkpoint file, ReadNative(shared.native()));

  const MutexLock lock(mutex_);
  const auto found = entries_.find(job.model());
  if (found != entries_.end() && found->second.is_led) return absl::OkStatus();
  if (EntryOf(job) == nullptr) {
    ASSIGN_OR_RETURN(VersionPtr loaded,
                     Load(job, file.graph, shared.revision()));
    RETURN_IF_ERROR(Open(job, std::move(loaded)));
    RouteToLog(entries_[job.model()].place);
    Log(LogLevel::kInfo, "weights_followed",
        {{"job", job.id()}, {"model", job.model()}});
  }
  Entry& entry = entries_[job.model()];
  Version& version = *entry.place.version;
  // A leader that has lost its lease may still write, but lower revisions.
  if (shared.revision() > version.revision()->number)
    RETURN_IF_ERROR(version.SetWeights(file.graph, shared.revision()));
  entry.stamp = stamp;
  entry.place.stepper->exploring_feed().Allow(shared.allowance());
  return absl::OkStatus();
}

bool Explorations::SendSpentAllowances() {
  bool is_full = false;
  {
    const MutexLock lock(mutex_);
    for (const auto& [model, entry] : entries_)
      is_full |=
          !entry.is_led && entry.place.stepper->exploring_feed().IsFull();
  }
  if (is_full) log_.Barrier(ExperienceLog::Reach::kThisReplica).IgnoreError();
  return is_full;
}

void Explorations::Follow(
    absl::Span<const std::shared_ptr<const api::Job>> jobs, Duration patience) {
  const std::vector<const api::Job*> followed = JobsToFollow(jobs);
  const TimePoint end = Clock().Now() + patience;
  while (!followed.empty()) {
    const auto stamps = store_.shared()->ReadStamps(kSharedWeightsKind);
    if (!stamps.ok()) return;
    for (const api::Job* job : followed) {
      const auto found = stamps->find(job->model());
      if (found == stamps->end()) continue;
      const absl::Status status = TakeWeights(*job, found->second.stamp);
      // The model may be on its way, or the job may just have ended.
      if (status.ok() || absl::IsNotFound(status)) continue;
      const std::string error(status.message());
      if (std::exchange(failures_[job->model()], error) == error) continue;
      Log(LogLevel::kError, "weights_outdated",
          {{"job", job->id()}, {"error", error}});
    }
    if (SendSpentAllowances()) eager_until_ = Clock().Now() + kEagerness;
    if (Clock().Now() >= std::min(end, eager_until_)) return;
    std::this_thread::sleep_for(kEagerFollowingPeriod);
  }
}

}  // namespace reflexd
