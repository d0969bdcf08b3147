#pragma once

#include <memory>
#include <vector>

#include "core/base/mutex.h"
#include "core/plan/backend.h"

namespace reflexd {

// Keeps an executable's idle lanes. Thread-safe.
class LanePool {
 public:
  struct Returner {
    LanePool* pool;
    void operator()(Lane* lane) const;
  };
  // Goes back to the pool, which must outlive it.
  using Lease = std::unique_ptr<Lane, Returner>;

  explicit LanePool(Executable& executable) : executable_(executable) {}

  // Makes lanes now, so that `count` leases at once allocate nothing.
  absl::Status Reserve(int count);

  // An idle lane, or else a new one.
  absl::StatusOr<Lease> Acquire();

 private:
  Executable& executable_;
  Mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
