#include "server/transport/fair_pool.h"

#include <utility>

namespace reflexd {

void FairPool::Post(const std::string& client, std::function<void()> task) {
  {
    const MutexLock lock(mutex_);
    const auto [queue, is_new] = queues_.try_emplace(client);
    queue->second.push_back(std::move(task));
    if (is_new) turns_.push_back(queue);
  }
  threads_.Post([this] { TakeNext()(); });
}

std::function<void()> FairPool::TakeNext() {
  const MutexLock lock(mutex_);
  const Queues::iterator queue = turns_.front();
  turns_.pop_front();
  std::function<void()> task = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) {
    queues_.erase(queue);
  } else {
    turns_.push_back(queue);
  }
  return task;
}

}  // namespace reflexd
