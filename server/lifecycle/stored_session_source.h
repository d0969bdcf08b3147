#pragma once

#include <atomic>
#include <vector>

#include "core/base/thread_pool.h"
#include "server/lifecycle/catalog.h"
#include "server/store/shared_store.h"

namespace reflexd {

// Asks the shared store about sessions: claims those that stopped replicas have
// saved, and keeps track of which replica holds which.
class StoredSessionSource final : public SessionSource {
 public:
  StoredSessionSource(SharedStore& store, Catalog& catalog,
                      Duration session_ttl)
      : store_(store), catalog_(catalog), session_ttl_(session_ttl) {}

  void Fetch(FetchRequest request) override;

 private:
  // One question for each model, about all that is waiting.
  void AskForWaiting(bool bulk);
  void AskFor(std::vector<FetchRequest> requests);
  absl::Status AskStore(const std::string& model,
                        absl::Span<const FetchRequest> requests,
                        SharedStore::SessionNews& news);
  void Reply(FetchRequest request, const SharedStore::SessionNews& news,
             Answer answer);

  SharedStore& store_;
  Catalog& catalog_;
  const Duration session_ttl_;
  // So that a silent database delays few steps.
  std::atomic<TimePoint> next_try_ = TimePoint::min();

  Mutex mutex_;
  std::vector<FetchRequest> waiting_ ABSL_GUARDED_BY(mutex_);
  // Requests for very many sessions, for which no control loop should wait.
  std::vector<FetchRequest> waiting_bulk_ ABSL_GUARDED_BY(mutex_);

  // Apart, because the first sleeps and the second loads versions.
  ThreadPool handing_over_{"reflexd-handover", 1};
  ThreadPool catching_up_{"reflexd-behind", 1};
  ThreadPool asking_{"reflexd-claim", 1};
  ThreadPool asking_bulk_{"reflexd-claims", 1};
};

}  // namespace reflexd
