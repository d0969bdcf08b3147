#include "server/app/replication.h"

#include <utility>

#include "server/app/repeat.h"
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

Replication::Replication(Catalog& catalog, Jobs& jobs, Duration session_ttl)
    : catalog_(catalog),
      jobs_(jobs),
      store_(*catalog.store().shared()),
      session_ttl_(session_ttl),
      following_models_(Repeat(kNewsPeriod, [this] { FollowModels(); })),
      following_jobs_(Repeat(4 * kNewsPeriod, [this] { FollowJobs(); })),
      reporting_(Repeat(kUsePeriod, [this] { ReportUse(); })) {}

void Replication::FollowModels() {
  const TimePoint now = Clock().Now();
  for (const std::string& name : store_.TakeChangedModels())
    stale_models_[name] = now;
  if (!store_.connected()) return;
  if (const auto all = stale_models_.find("");
      all != stale_models_.end() && all->second <= now) {
    all->second = now + kRetryPeriod;
    if (const auto models = catalog_.store().ReadModels(""); models.ok()) {
      stale_models_.erase(all);
      for (const auto& [name, model] : *models) stale_models_[name] = now;
    }
  }
  for (auto& [name, due] : stale_models_) {
    if (name.empty() || due > now) continue;
    const absl::Status status = catalog_.Refresh(name);
    due = status.ok() ? kNever : Clock().Now() + kRetryPeriod;
    if (status.ok()) continue;
    Log(LogLevel::kError, "model_outdated",
        {{"model", name}, {"error", status.message()}});
  }
  std::erase_if(stale_models_,
                [](const auto& entry) { return entry.second == kNever; });
}

void Replication::FollowJobs() {
  // No news comes of a lease that runs out.
  if (!store_.TakeObjectsChanged() && Clock().Now() < jobs_due_) return;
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
  if (store_.ReportUse(uses).ok()) reported_ = now;
  if (now < forgetting_due_) return;
  forgetting_due_ = now + std::chrono::minutes(1);
  store_.ForgetOld(session_ttl_, catalog_.options().recent).IgnoreError();
}

}  // namespace reflexd
