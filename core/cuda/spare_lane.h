#pragma once

#include <memory>
#include <utility>

#include "core/base/mutex.h"
#include "core/plan/backend.h"

namespace reflexd::cuda {

// Keeps the last lane that was let go of for whoever needs one next. A load
// checks, times and warms a model in turn, and a lane's graphs are dear to
// build. Thread-safe; it must outlive what it lends.
class SpareLane {
 public:
  // Null if there is none.
  std::unique_ptr<Lane> Take() {
    const MutexLock lock(mutex_);
    return std::move(spare_);
  }

  // Destroying the result makes `lane` the spare, unless it is in a batch.
  std::unique_ptr<Lane> Lend(std::unique_ptr<Lane> lane) {
    return std::make_unique<Loan>(*this, std::move(lane));
  }

 private:
  class Loan final : public Lane {
   public:
    Loan(SpareLane& owner, std::unique_ptr<Lane> lane)
        : owner_(owner), lane_(std::move(lane)) {}
    ~Loan() override {
      const MutexLock lock(owner_.mutex_);
      if (idle_) owner_.spare_.swap(lane_);
    }

    absl::Status Start(const Batch& batch) override {
      idle_ = false;
      return lane_->Start(batch);
    }
    absl::Status Finish() override {
      idle_ = true;
      return lane_->Finish();
    }

   private:
    SpareLane& owner_;
    std::unique_ptr<Lane> lane_;
    bool idle_ = true;
  };

  Mutex mutex_;
  std::unique_ptr<Lane> spare_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::cuda
