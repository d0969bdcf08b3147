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
    kReady,
    kDraining,  // Alive, but no longer ready.
    kFailed,
  };

  // Answers for each service that the router has when it starts serving.
  explicit HealthService(Router& router);

  // A condition never improves.
  void Set(Condition condition);

 private:
  class Watch;

  // A grpc.health.v1 ServingStatus.
  int StatusOf(const std::string& service) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Router& router_;
  mutable Mutex mutex_;
  Condition condition_ ABSL_GUARDED_BY(mutex_) = Condition::kReady;
  // Those that keep their turn until there is news.
  std::set<Watch*> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
