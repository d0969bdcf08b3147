#pragma once

#include <set>
#include <string>

#include "core/base/mutex.h"

namespace reflexd {

class Router;

// gRPC's health protocol. Thread-safe.
class HealthService {
 public:
  enum class Condition {
    kStarting,  // Alive, but not yet ready.
    kReady,
    kDraining,  // Alive, but no longer ready.
    kFailed,
  };

  // It must outlive the routers that it is added to.
  void AddTo(Router& router);

  // A condition never gives way to one that is listed before it.
  void Set(Condition condition);
  Condition condition() const;

 private:
  class Watch;

  // A grpc.health.v1 ServingStatus.
  int StatusOf(const std::string& service) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  Condition condition_ ABSL_GUARDED_BY(mutex_) = Condition::kStarting;
  // Those that keep their turn until there is news.
  std::set<Watch*> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
