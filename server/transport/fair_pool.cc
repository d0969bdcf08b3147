#include "server/transport/fair_pool.h"

#include <utility>

namespace reflexd {

void FairPool::Post(const std::string& client, std::function<void()> task) {
  {
    const MutexLock lock(mutex_);
    waiting_.Push(client, std::move(task));
  }
  threads_.Post([this] { TakeNext()(); });
}

bool FairPool::crowded() const {
  const MutexLock lock(mutex_);
  return waiting_.crowded();
}

std::function<void()> FairPool::TakeNext() {
  const MutexLock lock(mutex_);
  return waiting_.Pop();
}

}  // namespace reflexd
