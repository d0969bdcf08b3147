#pragma once

#include <map>
#include <string>
#include <thread>

#include "server/observe/clock.h"

namespace reflexd {

class Catalog;
class Jobs;
class SharedStore;

// Until it is destroyed, keeps this replica in step with the others on its
// store: it takes up their changes, and tells them which versions it uses.
class Replication {
 public:
  Replication(Catalog& catalog, Jobs& jobs, Duration session_ttl);

 private:
  void FollowModels();
  void FollowJobs();
  void ReportUse();

  Catalog& catalog_;
  Jobs& jobs_;
  SharedStore& store_;
  const Duration session_ttl_;

  // When to read each model that has changed. An empty name stands for all.
  std::map<std::string, TimePoint> stale_models_;
  TimePoint jobs_due_;
  TimePoint reported_;
  TimePoint forgetting_due_;

  std::jthread following_models_;
  std::jthread following_jobs_;
  std::jthread reporting_;
};

}  // namespace reflexd
