#include "server/lifecycle/stored_session_source.h"

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "server/lifecycle/saved_sessions.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

// This replica's copies of them are out of date.
void CloseForeign(const SessionSource::FetchRequest& request,
                  const SharedStore::SessionNews& news) {
  if (news.foreign.empty()) return;
  std::vector<absl::string_view> ids;
  for (const auto& [id, need] : request.sessions) {
    if (news.foreign.contains(StoredSessionKey(request.owner, id)))
      ids.push_back(id);
  }
  // It fails only when the server stops, and then no step runs.
  request.stepper->sessions().Close(request.owner, ids).IgnoreError();
}

}  // namespace

void StoredSessionSource::Fetch(FetchRequest request) {
  constexpr size_t kFewSessions = 256;
  const bool bulk = request.sessions.size() > kFewSessions;
  const MutexLock lock(mutex_);
  std::vector<FetchRequest>& waiting = bulk ? waiting_bulk_ : waiting_;
  waiting.push_back(std::move(request));
  if (waiting.size() > 1) return;
  (bulk ? asking_bulk_ : asking_).Post([this, bulk] { AskForWaiting(bulk); });
}

void StoredSessionSource::AskForWaiting(bool bulk) {
  std::map<Stepper*, std::vector<FetchRequest>> by_model;
  {
    const MutexLock lock(mutex_);
    for (FetchRequest& request :
         std::exchange(bulk ? waiting_bulk_ : waiting_, {}))
      by_model[request.stepper.get()].push_back(std::move(request));
  }
  for (auto& [stepper, requests] : by_model) AskFor(std::move(requests));
}

void StoredSessionSource::AskFor(std::vector<FetchRequest> requests) {
  const std::shared_ptr<Stepper> stepper = requests.front().stepper;
  SharedStore::SessionNews news;
  const bool answered = AskStore(stepper->model().name(), requests, news).ok();
  // A store that is in reach but does not answer may be taking a large save.
  const Answer answer{.confirmed = answered,
                      .may_arrive = !answered && store_.connected(),
                      .outage_ended = store_.reconnected(),
                      .answered = Clock().Now()};
  for (const FetchRequest& request : requests) CloseForeign(request, news);

  api::ExportSessionsResponse claimed;
  if (!ParseRecord(std::exchange(news.copied_records, ""), claimed).ok())
    claimed.Clear();
  MarkAsCopies(claimed);
  if (!claimed.MergeFromString(std::exchange(news.records, "")))
    claimed.Clear();
  const auto snapshot = stepper->model().snapshot();
  const bool behind =
      std::ranges::any_of(requests, &FetchRequest::lacks_weights) ||
      std::ranges::any_of(claimed.sessions(), [&](const auto& session) {
        return snapshot->Kept(session.version()) == nullptr;
      });
  auto finish = [this, stepper, behind, answer, news = std::move(news),
                 claimed = std::move(claimed),
                 requests = std::move(requests)]() mutable {
    // Without the version, a step is refused and says why.
    if (behind) catalog_.Refresh(stepper->model().name()).IgnoreError();
    if (!claimed.sessions().empty())
      OpenSavedSessions(claimed, *stepper).IgnoreError();
    for (FetchRequest& request : requests)
      Reply(std::move(request), news, answer);
  };
  behind ? catching_up_.Post(std::move(finish)) : finish();
}

absl::Status StoredSessionSource::AskStore(
    const std::string& model, absl::Span<const FetchRequest> requests,
    SharedStore::SessionNews& news) {
  constexpr std::chrono::seconds kRest(3);
  if (!store_.connected() || Clock().Now() < next_try_.load())
    return absl::UnavailableError("the store is not asked");
  SharedStore::SessionQuery query;
  for (const FetchRequest& request : requests) {
    for (const auto& [id, need] : request.sessions) {
      const std::string& key =
          query.keys.emplace_back(StoredSessionKey(request.owner, id));
      if (need == Need::kSaved) continue;
      query.watched.push_back(key);
      if (need == Need::kKeep) query.kept.insert(key);
      if (need == Need::kTake || need == Need::kOpen) query.taken.insert(key);
      if (need == Need::kTake) query.under_way.insert(key);
    }
  }
  if (query.keys.empty()) return absl::OkStatus();
  absl::Status status = store_.ClaimSessions(model, query, session_ttl_, news);
  if (status.ok()) return status;
  next_try_ = Clock().Now() + kRest;
  Log(LogLevel::kWarning, "claim_failed",
      {{"model", model}, {"error", status.message()}});
  return status;
}

void StoredSessionSource::Reply(FetchRequest request,
                                const SharedStore::SessionNews& news,
                                Answer answer) {
  Duration wait{};
  for (const auto& [id, need] : request.sessions) {
    if (need == Need::kSaved) continue;
    const std::string key = StoredSessionKey(request.owner, id);
    answer.may_arrive |= news.leaving.contains(key);
    if (need != Need::kOpen && need != Need::kTake) continue;
    // Without the store's answer, any id may have just changed hands.
    if (!answer.confirmed && request.newcomer) wait = kHolderTrust;
    if (const auto taken = news.changed_hands.find(key);
        taken != news.changed_hands.end())
      wait = std::max(wait, kHolderTrust - taken->second);
  }
  if (wait == Duration::zero()) return request.then(answer);
  handing_over_.Post([request = std::move(request), answer, wait] {
    std::this_thread::sleep_until(answer.answered + wait);
    request.then(answer);
  });
}

}  // namespace reflexd
