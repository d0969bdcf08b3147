#include "server/transport/fair_budget.h"

#include <algorithm>
#include <utility>

#include "server/access/fair_share.h"

namespace reflexd {

int64_t FairBudget::used() const {
  const MutexLock lock(mutex_);
  return used_;
}

int64_t FairBudget::returned() const {
  const MutexLock lock(mutex_);
  return returned_;
}

int64_t FairBudget::HeldBy(const std::string& client) const {
  const auto found = held_.find(client);
  return found == held_.end() ? 0 : found->second;
}

void FairBudget::Reclaim(int64_t amount, int64_t held) {
  const auto end = reclaimable_.upper_bound(Clock().Now());
  for (auto entry = reclaimable_.begin(); entry != end && amount > 0;) {
    Share& share = *entry->second;
    if (HeldBy(share.client_) < held) {
      ++entry;
      continue;
    }
    entry = reclaimable_.erase(entry);
    share.reclaimable_.reset();
    amount -= share.amount_;
    share.reclaim_();
  }
}

bool FairBudget::Share::Resize(int64_t amount) {
  const MutexLock lock(budget_.mutex_);
  if (reclaimable_) budget_.reclaimable_.erase(*reclaimable_);
  reclaimable_.reset();
  const int64_t change = amount - amount_;
  const auto account = budget_.held_.try_emplace(client_).first;
  const int64_t held = account->second;
  if (change > 0) {
    // One share can be a large part of the budget, so a client that holds any
    // must also leave room for another client's share of the same size.
    const int64_t left = budget_.limit_ - budget_.used_ - change;
    if (!FitsFairShare(budget_.limit_, budget_.used_, held, change) ||
        (held > amount_ && left < amount)) {
      if (held == 0) budget_.held_.erase(account);
      budget_.Reclaim(change, held);
      return false;
    }
  }
  amount_ = amount;
  budget_.used_ += change;
  budget_.returned_ += std::max<int64_t>(-change, 0);
  account->second += change;
  if (account->second == 0) budget_.held_.erase(account);
  return true;
}

void FairBudget::Share::AllowReclaiming(TimePoint when,
                                        std::function<void()> reclaim) {
  if (amount_ == 0) return;
  const MutexLock lock(budget_.mutex_);
  if (reclaimable_) return;
  reclaim_ = std::move(reclaim);
  reclaimable_ = budget_.reclaimable_.emplace(when, this);
}

}  // namespace reflexd
