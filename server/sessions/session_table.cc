#include "server/sessions/session_table.h"

#include <random>
#include <utility>

namespace reflexd {
namespace {

uint64_t UniqueSeed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

SessionTable::SessionTable(SessionQuota& quota, Duration ttl)
    : quota_(quota), ttl_(ttl), marks_(UniqueSeed()) {}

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
  losses_.insert(absl::HashOf(session.key_hash, arrival.channel, last_step));
}

bool SessionTable::HasLost(const Session& session, uint64_t channel,
                           std::optional<uint64_t> last_step) const {
  const size_t loss = absl::HashOf(session.key_hash, channel, last_step);
  return losses_.contains(loss) || earlier_losses_.contains(loss);
}

void SessionTable::Unassign(Session& session) {
  if (session.version == nullptr) return;
  session.version->executable().slab().Free(session.slots);
  --session.version->sessions();
  --size_;
  session.version = nullptr;
}

}  // namespace reflexd
