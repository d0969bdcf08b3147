#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "server/models/guard_settings.h"
#include "server/models/version.h"
#include "server/observe/clock.h"
#include "server/sessions/fingerprint.h"
#include "server/sessions/quota.h"

namespace reflexd {

struct RowClaim;

// Two rows of a version's slab: the state, and room for the next one. Owning
// both, an open session can step even when the device has no memory left.
using SlotPair = std::array<Slot, 2>;

// What a session keeps of its last step, to go on from it or to answer a retry.
struct LastStep {
  uint64_t number = 0;
  uint64_t episode_steps = 0;
  Fingerprint request;
  absl::InlinedVector<float, 4> outputs;  // Empty if imported without them.
  uint64_t revision = 0;
  uint32_t statistics = 0;  // That revision's StatisticsId; 0 if unknown.
  uint32_t mark = 0;        // Names the state that it left; 0 if unknown.
  bool started = false;
  bool explored = false;    // This step did, or one since the last reset.
  bool needs_mark = false;  // The robot may have seen another state.
  // Whether the robot's latest token has all that a replay from it needs.
  bool log_may_follow = false;
  GuardSet clamped = 0;
};

// The latest report that has been counted for a session.
struct CountedReport {
  uint64_t step = 0;
  uint32_t fingerprint = 0;  // 0 if there has been none.
};

// The action before the last, for a robot that misses the last one while its
// token is still from a time without a bound on change.
struct EarlierAction {
  uint32_t mark = 0;
  uint64_t ports_id = 0;
  std::vector<float> values;
};

// How a session's last step reached this server. It is never saved.
struct Arrival {
  enum class Proof : uint8_t { kRestored, kOrder, kNumber, kMark };

  Proof proof = Proof::kRestored;
  uint64_t channel = 0;  // See StepRequest.
  // Changes at each step that does not go on from the state here. It is 0 if
  // there has been none.
  uint32_t lineage = 0;
  // Whether the store has named this replica as the session's holder.
  bool held = false;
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
  size_t key_hash = 0;
  // Of the last step. Null while the first is in flight: it is not open yet.
  VersionPtr version;
  SlotPair slots = {};
  TimePoint last_used;

  LastStep last;
  Arrival arrival;
  CountedReport reported;
  std::unique_ptr<EarlierAction> earlier;  // Null unless change is bounded.

  bool closing = false;  // Closed while claimed; it goes when the claim ends.
  uint32_t position = 0;
  // The row in flight. Only its batch changes or removes the session meanwhile.
  RowClaim* claim = nullptr;

  bool open() const { return version != nullptr && !closing; }
};

// One model's sessions. Entries keep their address and position. Not
// thread-safe.
class SessionTable {
 public:
  // With a `ttl` of zero, sessions never expire.
  SessionTable(SessionQuota& quota, Duration ttl) : quota_(quota), ttl_(ttl) {}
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
  // Removes it behind its client's back: now, or when its claim ends.
  void Close(Session& session);

  // Whether a session that was last used then is gone.
  bool HasExpired(TimePoint last_used, TimePoint now) const {
    return ttl_ != Duration::zero() && last_used < now - ttl_;
  }
  // Returns whether it removed the session. A claimed one never expires.
  bool RemoveIfExpired(Session& session, TimePoint now);
  int64_t expired() const { return expired_; }

  // A client that sends no marks is not told when it loses its session, and a
  // new one with that id may reach the same step. So the table remembers the
  // channel and the step of such losses, for the latest 100,000 or more.
  void NoteLoss(const Session& session);
  uint32_t NewLineage() { return ++lineages_; }
  // `channel` has a part in the session as it is now. If it has jumped to a
  // step, by a reset or a token, that may be a late copy of an earlier one.
  void ForgetLoss(const Session& session, uint64_t channel,
                  std::optional<uint64_t> jumped_to);
  // Whether `channel` last saw another state under this id, after a step from
  // `earliest` on or after one without a number.
  bool HasLost(const Session& session, uint64_t channel,
               uint64_t earliest) const;
  // Whether `start`, which begins an episode, repeats the last step that ran
  // for `channel` before it lost the session, and on another version.
  struct Start {
    uint64_t number = 0;
    Fingerprint request;
    uint64_t version = 0;
  };
  bool HasRunOtherwise(const Session& session, uint64_t channel,
                       const Start& start) const;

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
      return session->key_hash;
    }
    bool operator()(const Session* session, const SessionKey& key) const {
      return session->id == key.id && session->owner == key.owner;
    }
    bool operator()(const Session* a, const Session* b) const { return a == b; }
  };

  struct Loss {
    std::optional<uint64_t> last_step;
    uint32_t lineage = 0;
    uint32_t last_request = 0;  // Its fingerprint, shortened.
    uint64_t version = 0;
    // Above `last_step` if that may have been a late copy of an earlier step.
    uint64_t furthest_step = 0;
    bool forgotten = false;  // All but `furthest_step` is.
  };
  // By the hash of the session's key and the channel.
  using Losses = absl::flat_hash_map<size_t, Loss>;

  const Loss* FindLoss(const Session& session, uint64_t channel) const;
  void Unassign(Session& session);

  SessionQuota& quota_;
  const Duration ttl_;
  std::deque<Session> entries_;
  std::vector<uint32_t> unused_;
  absl::flat_hash_set<Session*, ByKey, ByKey> by_key_;
  int64_t size_ = 0;  // Sessions that have a version.
  int64_t expired_ = 0;
  uint32_t lineages_ = 0;
  Losses losses_;
  Losses earlier_losses_;
};

}  // namespace reflexd
