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
  quota_.Return(SessionLoad::Of(session.version.get()));
  Unassign(session);
  by_key_.erase(&session);
  unused_.push_back(session.position);
  session = {};
}

void SessionTable::Unassign(Session& session) {
  if (session.version == nullptr) return;
  session.version->executable().slab().Free(session.slots);
  --session.version->sessions();
  --size_;
  session.version = nullptr;
}

}  // namespace reflexd
