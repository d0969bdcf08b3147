#include "server/lifecycle/drained_sessions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "server/lifecycle/saved_sessions.h"
#include "server/observe/log.h"
#include "server/store/shared_store.h"

namespace reflexd {

void DrainedSessions::Fetch(Wish wish) {
  const MutexLock lock(mutex_);
  waiting_.push_back(std::move(wish));
  if (waiting_.size() == 1) claiming_.Post([this] { ClaimWaiting(); });
}

void DrainedSessions::ClaimWaiting() {
  std::map<Stepper*, std::vector<Wish>> by_model;
  {
    const MutexLock lock(mutex_);
    for (Wish& wish : std::exchange(waiting_, {}))
      by_model[wish.stepper.get()].push_back(std::move(wish));
  }
  for (auto& [stepper, wishes] : by_model) {
    const std::string& model = stepper->model().name();
    api::ExportSessionsResponse claimed;
    if (!ParseRecord(Claim(model, wishes), claimed).ok()) claimed.Clear();
    const auto lineup = stepper->model().lineup();
    const bool behind =
        std::ranges::any_of(wishes, &Wish::lacks_weights) ||
        std::ranges::any_of(claimed.sessions(), [&](const auto& session) {
          return !lineup->versions.contains(session.version());
        });
    auto finish = [this, behind, claimed = std::move(claimed),
                   wishes = std::move(wishes)] {
      Stepper& target = *wishes.front().stepper;
      // Without the version, a step is refused and says why.
      if (behind) catalog_.Refresh(target.model().name()).IgnoreError();
      if (!claimed.sessions().empty())
        OpenSavedSessions(claimed, target).IgnoreError();
      for (const Wish& wish : wishes) wish.then();
    };
    behind ? catching_up_.Post(std::move(finish)) : finish();
  }
}

std::string DrainedSessions::Claim(const std::string& model,
                                   const std::vector<Wish>& wishes) {
  constexpr std::chrono::seconds kRest(3);
  SharedStore& store = *catalog_.store().shared();
  if (!store.connected() || Clock().Now() < next_try_) return "";
  std::vector<std::string> keys;
  for (const Wish& wish : wishes) {
    for (const absl::string_view id : wish.ids)
      keys.push_back(StoredSessionKey(wish.owner, id));
  }
  absl::StatusOr<std::string> records =
      store.ClaimSessions(model, keys, session_ttl_);
  if (records.ok()) return *std::move(records);
  next_try_ = Clock().Now() + kRest;
  Log(LogLevel::kWarning, "claim_failed",
      {{"model", model}, {"error", records.status().message()}});
  return "";
}

}  // namespace reflexd
