#pragma once

#include <vector>

#include "core/base/thread_pool.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// Claims the sessions that stopped replicas have left in the shared store.
class DrainedSessions final : public SessionSource {
 public:
  DrainedSessions(Catalog& catalog, Duration session_ttl)
      : catalog_(catalog), session_ttl_(session_ttl) {}

  void Fetch(Wish wish) override;

 private:
  // One claim for each model, of all that is waiting.
  void ClaimWaiting();
  std::string Claim(const std::string& model, const std::vector<Wish>& wishes);

  Catalog& catalog_;
  const Duration session_ttl_;
  TimePoint next_try_;  // So that a silent database delays few steps.

  Mutex mutex_;
  std::vector<Wish> waiting_ ABSL_GUARDED_BY(mutex_);

  // Apart, because loading a version may take long.
  ThreadPool catching_up_{"reflexd-behind", 1};
  ThreadPool claiming_{"reflexd-claim", 1};
};

}  // namespace reflexd
