#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "core/base/mutex.h"
#include "server/observe/clock.h"

namespace reflexd {

// An amount, of bytes or of calls, of which each client may take a fair share.
// Thread-safe.
class FairBudget {
 public:
  class Share;

  explicit FairBudget(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const;
  // All that has ever been given back.
  int64_t returned() const;

 private:
  using Reclaimable = std::multimap<TimePoint, Share*>;

  int64_t HeldBy(const std::string& client) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Asks for `amount` back from clients that hold at least `held`.
  void Reclaim(int64_t amount, int64_t held)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  mutable Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t returned_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<std::string, int64_t> held_ ABSL_GUARDED_BY(mutex_);
  Reclaimable reclaimable_ ABSL_GUARDED_BY(mutex_);
};

// A client's part of a budget, which is given back when this is destroyed. One
// thread may use it at a time. An empty share takes no lock.
class FairBudget::Share {
 public:
  // `client` must outlive the share, and not change while it holds anything.
  Share(FairBudget& budget, const std::string& client)
      : budget_(budget), client_(client) {}
  ~Share() { Release(); }
  Share(const Share&) = delete;

  // Returns whether the share now holds at least `amount`.
  bool GrowTo(int64_t amount) { return amount <= amount_ || Resize(amount); }
  void ShrinkTo(int64_t amount) {
    if (amount < amount_) Resize(amount);
  }
  void Release() { ShrinkTo(0); }

  // From `when` until the share next changes, a client that finds no room may
  // call `reclaim`, once and with the budget locked. That should lead to the
  // share's release, on another thread or later.
  void AllowReclaiming(TimePoint when, std::function<void()> reclaim);

 private:
  friend class FairBudget;

  bool Resize(int64_t amount);

  FairBudget& budget_;
  const std::string& client_;
  // These change only under the budget's mutex.
  int64_t amount_ = 0;
  std::function<void()> reclaim_;
  std::optional<Reclaimable::iterator> reclaimable_;
};

}  // namespace reflexd
