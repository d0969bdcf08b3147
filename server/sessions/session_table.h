#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "server/models/version.h"
#include "server/observe/clock.h"
#include "server/sessions/fingerprint.h"
#include "server/sessions/quota.h"

namespace reflexd {

struct StepRow;

// Two rows of a version's slab: the state, and room for the next one. Owning
// both, an open session can step even when the device has no memory left.
using SlotPair = std::array<Slot, 2>;

// Kept to answer a retry.
struct LastStep {
  uint64_t number = 0;
  Fingerprint request;
  absl::InlinedVector<float, 4> outputs;  // Empty if imported without them.
  uint64_t revision = 0;
  bool started = false;
};

// Each owner, which is a token's name, has a space of session ids to itself.
struct SessionKey {
  absl::string_view owner;
  absl::string_view id;
};

// One robot's run of a model.
struct Session {
  std::string owner;
  std::string id;  // Empty while the entry is unused.
  // Of the last step. Null while the first is in flight: it is not open yet.
  VersionPtr version;
  SlotPair slots = {};
  TimePoint last_used;

  LastStep last;
  uint64_t stream = 0;  // The last step's StepRequest::stream. Never saved.

  bool closing = false;  // Closed while claimed; it goes when the claim ends.
  uint32_t position = 0;
  // The row in flight. Only its batch changes or removes the session meanwhile.
  StepRow* claim = nullptr;

  bool open() const { return version != nullptr && !closing; }
};

// One model's sessions. Entries keep their address and position. Not
// thread-safe.
class SessionTable {
 public:
  explicit SessionTable(SessionQuota& quota) : quota_(quota) {}
  ~SessionTable();
  SessionTable(const SessionTable&) = delete;

  Session* Find(const SessionKey& key) {
    const auto found = by_key_.find(key);
    return found == by_key_.end() ? nullptr : *found;
  }
  // Looks at `position` first, and updates it.
  Session* Find(const SessionKey& key, uint32_t& position) {
    if (position < entries_.size() && !key.id.empty()) {
      if (Session* likely = &entries_[position]; ByKey()(likely, key))
        return likely;
    }
    Session* found = Find(key);
    if (found != nullptr) position = found->position;
    return found;
  }
  Session& FindOrAdd(const SessionKey& key);

  // Gives `session` a version and slots in its slab, releasing those it had.
  // The caller has taken the difference from the quota; Remove returns it all.
  void Assign(Session& session, VersionPtr version, SlotPair slots);
  void Remove(Session& session);

  // For walking the table. Some entries are unused.
  size_t positions() const { return entries_.size(); }
  Session& at(size_t position) { return entries_[position]; }

  int64_t size() const { return size_; }
  SessionQuota& quota() { return quota_; }

 private:
  // Hashes and compares a session by its key.
  struct ByKey {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    size_t operator()(const SessionKey& key) const {
      return absl::HashOf(key.owner, key.id);
    }
    size_t operator()(const Session* session) const {
      return (*this)(SessionKey{session->owner, session->id});
    }
    bool operator()(const Session* session, const SessionKey& key) const {
      return session->id == key.id && session->owner == key.owner;
    }
    bool operator()(const Session* a, const Session* b) const { return a == b; }
  };

  void Unassign(Session& session);

  SessionQuota& quota_;
  std::deque<Session> entries_;
  std::vector<uint32_t> unused_;
  absl::flat_hash_set<Session*, ByKey, ByKey> by_key_;
  int64_t size_ = 0;  // Sessions that have a version.
};

}  // namespace reflexd
