#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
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

// One robot's run of a model.
struct Session {
  std::string id;  // Empty while the entry is unused.
  // Of the last step. Null while the first is in flight: it is not open yet.
  VersionPtr version;
  SlotPair slots = {};
  TimePoint last_used;

  LastStep last;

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

  Session* Find(absl::string_view id) {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? nullptr : found->second;
  }
  Session& FindOrAdd(absl::string_view id);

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
  void Unassign(Session& session);

  SessionQuota& quota_;
  std::deque<Session> entries_;
  std::vector<uint32_t> unused_;
  absl::flat_hash_map<absl::string_view, Session*> by_id_;
  int64_t size_ = 0;  // Sessions that have a version.
};

}  // namespace reflexd
