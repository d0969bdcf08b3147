#include "server/sessions/session_table.h"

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
  if (losses_.size() == kLossesKept)
    earlier_losses_ = std::exchange(losses_, {});
  losses_[absl::HashOf(session.key_hash, arrival.channel)] = {last_step,
                                                              arrival.lineage};
}

void SessionTable::ForgetLoss(const Session& session, uint64_t channel) {
  for (Losses* losses : {&losses_, &earlier_losses_})
    losses->erase(absl::HashOf(session.key_hash, channel));
}

bool SessionTable::HasLost(const Session& session, uint64_t channel,
                           uint64_t earliest) const {
  for (const Losses* losses : {&losses_, &earlier_losses_}) {
    const auto found = losses->find(absl::HashOf(session.key_hash, channel));
    if (found == losses->end()) continue;
    const auto& [last_step, lineage] = found->second;
    // The next step may be a retry of the one that ran on the lost state.
    const uint64_t latest = session.last.number + 1;
    return (lineage == 0 || lineage != session.arrival.lineage) &&
           (!last_step || (*last_step >= earliest && *last_step <= latest));
  }
  return false;
}

void SessionTable::Unassign(Session& session) {
  if (session.version == nullptr) return;
  session.version->executable().slab().Free(session.slots);
  --session.version->sessions();
  --size_;
  session.version = nullptr;
}

}  // namespace reflexd
