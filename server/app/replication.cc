#include "server/app/replication.h"

#include <utility>

#include "server/app/repeat.h"
#include "server/learning/explorations.h"
#include "server/observe/log.h"
#include "server/store/shared_store.h"
#include "server/training/jobs.h"

namespace reflexd {
namespace {

// Looking for news costs nothing but a lock.
constexpr std::chrono::milliseconds kNewsPeriod(25);
constexpr std::chrono::seconds kRetryPeriod(2);
constexpr std::chrono::seconds kUsePeriod(2);

}  // namespace

Replication::Replication(Catalog& catalog, Jobs& jobs,
                         Explorations& explorations, Store& store,
                         Duration session_ttl)
    : catalog_(catalog),
      jobs_(jobs),
      store_(store),
      session_ttl_(session_ttl),
      following_models_(Repeat(kNewsPeriod, [this] { FollowModels(); })),
      following_jobs_(Repeat(4 * kNewsPeriod, [this] { FollowJobs(); })),
      following_weights_(Repeat(
          kNewsPeriod,
          [&jobs, &explorations] {
            explorations.Follow(jobs.List(), /*patience=*/8 * kNewsPeriod);
          })),
      reporting_(Repeat(kUsePeriod, [this] { ReportUse(); })) {}

void Replication::FollowModels() {
  const TimePoint now = Clock().Now();
  std::set<std::string> changed = store_.shared()->TakeChangedModels();
  if (changed.erase("") > 0) all_models_due_ = now;
  const bool connected = store_.shared()->connected();
  if (connected && all_models_due_ <= now) {
    all_models_due_ = now + kRetryPeriod;
    if (const auto models = store_.ReadModels(""); models.ok()) {
      all_models_due_ = kNever;
      for (const auto& [name, model] : *models) changed.insert(name);
    }
  }
  const MutexLock lock(mutex_);
  for (const std::string& name : changed) stale_models_[name] = now;
  if (!connected) return;
  for (auto model = stale_models_.begin(); model != stale_models_.end();) {
    if (model->second <= now && catching_up_.insert(model->first).second) {
      loaders_.Post([this, name = model->first] { CatchUp(name); });
      model = stale_models_.erase(model);
    } else {
      ++model;
    }
  }
}

void Replication::CatchUp(const std::string& name) {
  const absl::Status status = catalog_.Refresh(name);
  if (!status.ok()) {
    Log(LogLevel::kError, "model_outdated",
        {{"model", name}, {"error", status.message()}});
  }
  const MutexLock lock(mutex_);
  catching_up_.erase(name);
  if (!status.ok())
    stale_models_.try_emplace(name, Clock().Now() + kRetryPeriod);
}

void Replication::FollowJobs() {
  // No news comes of a lease that runs out.
  if (!store_.shared()->TakeObjectsChanged() && Clock().Now() < jobs_due_)
    return;
  jobs_due_ = Clock().Now() + std::chrono::seconds(1);
  jobs_.Refresh().IgnoreError();
}

void Replication::ReportUse() {
  const TimePoint now = Clock().Now();
  std::vector<SharedStore::VersionUse> uses;
  for (const auto& state : catalog_.List()) {
    for (const auto& [number, kept] : state->versions) {
      Version& version = *kept->loaded;
      if (version.sessions() > 0 || version.last_used() >= reported_ ||
          number == state->record.active_version()) {
        uses.push_back({state->name, number, version.sessions()});
      }
    }
  }
  if (store_.shared()->ReportUse(uses).ok()) reported_ = now;
  if (now < forgetting_due_) return;
  forgetting_due_ = now + std::chrono::minutes(1);
  store_.shared()
      ->ForgetOld(session_ttl_, catalog_.options().recent)
      .IgnoreError();
}

}  // namespace reflexd
