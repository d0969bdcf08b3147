#include "server/sessions/session_table.h"

#include <algorithm>
#include <utility>

namespace reflexd {

SessionTable::~SessionTable() {
  for (Session& session : entries_) {
    if (!session.id.empty()) Remove(session);
  }
}

Session& SessionTable::FindOrAdd(const SessionKey& key) {
  if (Session* found = Find(key)) return *found;
  if (unused_.empty()) {
    unused_.push_back(entries_.size());
    entries_.emplace_back();
  }
  Session& session = entries_[unused_.back()];
  session.position = unused_.back();
  unused_.pop_back();
  session.owner = std::string(key.owner);
  session.id = std::string(key.id);
  session.key_hash = ByKey()(key);
  by_key_.insert(&session);
  return session;
}

void SessionTable::Assign(Session& session, VersionPtr version,
                          SlotPair slots) {
  Unassign(session);
  session.version = std::move(version);
  session.slots = slots;
  ++session.version->sessions();
  ++size_;
}

void SessionTable::Remove(Session& session) {
  quota_.Return(session.owner, SessionLoad::Of(session.version.get()));
  Unassign(session);
  by_key_.erase(&session);
  unused_.push_back(session.position);
  session = {};
}

void SessionTable::Close(Session& session) {
  NoteLoss(session);
  session.closing = true;
  if (session.claim == nullptr) Remove(session);
}

bool SessionTable::RemoveIfExpired(Session& session, TimePoint now) {
  if (!HasExpired(session.last_used, now) || session.claim != nullptr)
    return false;
  Close(session);
  ++expired_;
  return true;
}

void SessionTable::NoteLoss(const Session& session) {
  constexpr size_t kLossesKept = 100'000;
  const Arrival& arrival = session.arrival;
  std::optional<uint64_t> last_step;
  if (arrival.proof == Arrival::Proof::kNumber) {
    last_step = session.last.number;
  } else if (arrival.proof != Arrival::Proof::kOrder) {
    return;
  }
  const Loss* before = FindLoss(session, arrival.channel);
  const Loss loss{
      .last_step = last_step,
      .lineage = arrival.lineage,
      .last_request = session.last.request.mark(),
      .version = session.version->number(),
      .furthest_step =
          std::max(last_step.value_or(0), before ? before->furthest_step : 0)};
  if (losses_.size() == kLossesKept)
    earlier_losses_ = std::exchange(losses_, {});
  losses_[absl::HashOf(session.key_hash, arrival.channel)] = loss;
}

void SessionTable::ForgetLoss(const Session& session, uint64_t channel,
                              std::optional<uint64_t> jumped_to) {
  for (Losses* losses : {&losses_, &earlier_losses_}) {
    const auto found = losses->find(absl::HashOf(session.key_hash, channel));
    if (found == losses->end()) continue;
    found->second.forgotten = true;
    if (!jumped_to || found->second.furthest_step <= *jumped_to)
      losses->erase(found);
  }
}

const SessionTable::Loss* SessionTable::FindLoss(const Session& session,
                                                 uint64_t channel) const {
  for (const Losses* losses : {&losses_, &earlier_losses_}) {
    const auto found = losses->find(absl::HashOf(session.key_hash, channel));
    if (found != losses->end()) return &found->second;
  }
  return nullptr;
}

bool SessionTable::HasLost(const Session& session, uint64_t channel,
                           uint64_t earliest) const {
  const Loss* loss = FindLoss(session, channel);
  if (loss == nullptr || loss->forgotten) return false;
  // The next step may be a retry of the one that ran on the lost state.
  const auto leads_here = [&](uint64_t step) {
    return step >= earliest && step <= session.last.number + 1;
  };
  return (loss->lineage == 0 || loss->lineage != session.arrival.lineage) &&
         (!loss->last_step || leads_here(*loss->last_step) ||
          leads_here(loss->furthest_step));
}

bool SessionTable::HasRunOtherwise(const Session& session, uint64_t channel,
                                   const Start& start) const {
  const Loss* loss = FindLoss(session, channel);
  return loss != nullptr && !loss->forgotten &&
         loss->last_step == start.number &&
         loss->last_request == start.request.mark() &&
         loss->version != start.version;
}

void SessionTable::Unassign(Session& session) {
  if (session.version == nullptr) return;
  session.version->executable().slab().Free(session.slots);
  --session.version->sessions();
  --size_;
  session.version = nullptr;
}

}  // namespace reflexd
