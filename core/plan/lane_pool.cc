#include "core/plan/lane_pool.h"

#include "core/base/status.h"

namespace reflexd {

void LanePool::Returner::operator()(Lane* lane) const {
  const MutexLock lock(pool->mutex_);
  pool->idle_.emplace_back(lane);
}

absl::Status LanePool::Reserve(int count) {
  std::vector<Lease> leases;
  for (int i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(Lease lease, Acquire());
    leases.push_back(std::move(lease));
  }
  return absl::OkStatus();
}

absl::StatusOr<LanePool::Lease> LanePool::Acquire() {
  {
    const MutexLock lock(mutex_);
    if (!idle_.empty()) {
      Lease lease(idle_.back().release(), {this});
      idle_.pop_back();
      return lease;
    }
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, executable_.NewLane());
  return Lease(lane.release(), {this});
}

}  // namespace reflexd
