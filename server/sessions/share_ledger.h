#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "absl/strings/string_view.h"
#include "server/access/fair_share.h"

namespace reflexd {

// Who holds how much of an amount that tokens' names share, each within
// FitsFairShare. Not thread-safe: it goes under the lock of what it counts.
class ShareLedger {
 public:
  enum class Answer { kGranted, kFull, kOverShare };

  // What one name holds. It stays valid for as long as the ledger.
  class Account {
    friend class ShareLedger;
    int64_t held_ = 0;
    bool alone_ = false;
  };

  explicit ShareLedger(int64_t limit) : limit_(limit) {}

  Account& AccountOf(absl::string_view name) {
    const std::string_view key(name.data(), name.size());
    auto found = accounts_.find(key);
    if (found == accounts_.end()) {
      found = accounts_.emplace(key, Account()).first;
      // Only a server without tokens has the empty name, and it has no other.
      found->second.alone_ = name.empty();
    }
    return found->second;
  }

  Answer Ask(const Account& account, int64_t amount) const {
    if (amount <= 0) return Answer::kGranted;
    if (amount > free()) return Answer::kFull;
    const bool fair = account.alone_ || account.held_ == 0 ||
                      FitsFairShare(limit_, total_, account.held_, amount);
    return fair ? Answer::kGranted : Answer::kOverShare;
  }

  // A negative amount is given back.
  void Add(Account& account, int64_t amount) {
    account.held_ += amount;
    total_ += amount;
  }

  int64_t limit() const { return limit_; }
  int64_t free() const { return limit_ - total_; }

 private:
  const int64_t limit_;
  int64_t total_ = 0;
  std::map<std::string, Account, std::less<>> accounts_;
};

}  // namespace reflexd
