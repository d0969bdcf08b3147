#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <string>

namespace reflexd {

// Tasks whose clients take turns, so that a task waits for at most one of each
// other client's. Not thread-safe.
class TurnQueue {
 public:
  bool empty() const { return turns_.empty(); }
  size_t clients() const { return turns_.size(); }
  bool Has(const std::string& client) const { return queues_.contains(client); }
  // True from when many tasks are waiting until a task finds none before it.
  // Only then does a wait mean that the server is behind.
  bool crowded() const { return crowded_; }

  void Push(const std::string& client, std::function<void()> task);
  // The queue must not be empty.
  std::function<void()> Pop();

  // Call it when a task proves to have waited too long. In order of arrival,
  // every task would then be late. So for a while most turns go to the newest
  // tasks, which can still be on time, and the rest to the oldest.
  void FavourNewest() { favoured_turns_ = 1024; }

 private:
  struct Queue {
    std::list<std::function<void()>> tasks;
    size_t turns = 0;  // That it has had.
  };
  using Queues = std::map<std::string, Queue>;

  Queues queues_;  // None is empty.
  std::deque<Queues::iterator> turns_;
  size_t size_ = 0;
  bool crowded_ = false;
  int favoured_turns_ = 0;
  size_t pops_ = 0;
};

}  // namespace reflexd
