#pragma once

#include <map>
#include <set>
#include <string>
#include <thread>

#include "core/base/thread_pool.h"
#include "server/observe/clock.h"

namespace reflexd {

class Catalog;
class Jobs;
class Explorations;
class Store;

// Until it is destroyed, keeps this replica in step with the others on its
// store: it takes up their changes, and tells them which versions it uses.
class Replication {
 public:
  Replication(Catalog& catalog, Jobs& jobs, Explorations& explorations,
              Store& store, Duration session_ttl);

 private:
  void FollowModels();
  void CatchUp(const std::string& name);
  void FollowJobs();
  void ReportUse();

  Catalog& catalog_;
  Jobs& jobs_;
  Store& store_;
  const Duration session_ttl_;

  Mutex mutex_;
  // When to read each model that has changed.
  std::map<std::string, TimePoint> stale_models_ ABSL_GUARDED_BY(mutex_);
  // The models that have a task in `loaders_`, which is at most one each.
  std::set<std::string> catching_up_ ABSL_GUARDED_BY(mutex_);

  TimePoint all_models_due_ = kNever;
  TimePoint jobs_due_;
  TimePoint reported_;
  TimePoint forgetting_due_;

  // Several, so that a model that is slow to load holds up no other.
  ThreadPool loaders_{"reflexd-follow", 8};
  std::jthread following_models_;
  std::jthread following_jobs_;
  std::jthread following_weights_;
  std::jthread reporting_;
};

}  // namespace reflexd
