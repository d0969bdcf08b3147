#include "server/transport/turn_queue.h"

#include <utility>

namespace reflexd {

void TurnQueue::Push(const std::string& client, std::function<void()> task) {
  constexpr size_t kCrowd = 32;
  crowded_ = size_ >= kCrowd || (crowded_ && size_ > 0);
  ++size_;
  const auto [queue, is_new] = queues_.try_emplace(client);
  queue->second.tasks.push_back(std::move(task));
  if (is_new) turns_.push_back(queue);
}

std::function<void()> TurnQueue::Pop() {
  constexpr size_t kTurnsPerOldest = 6;
  const bool favour = favoured_turns_ > 0;
  if (favour) --favoured_turns_;
  // Robots on connections of their own are a client each, with a single task.
  const Queue& last = turns_.back()->second;
  const bool newest_client = favour && ++pops_ % kTurnsPerOldest != 0 &&
                             last.turns == 0 && last.tasks.size() == 1;
  const Queues::iterator queue = newest_client ? turns_.back() : turns_.front();
  newest_client ? turns_.pop_back() : turns_.pop_front();

  auto& [tasks, turns] = queue->second;
  const bool newest = ++turns % kTurnsPerOldest != 0 && favour;
  std::function<void()> task = std::move(newest ? tasks.back() : tasks.front());
  newest ? tasks.pop_back() : tasks.pop_front();
  --size_;
  if (tasks.empty()) {
    queues_.erase(queue);
  } else {
    turns_.push_back(queue);
  }
  return task;
}

}  // namespace reflexd
