#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>

#include "absl/strings/string_view.h"
#include "server/observe/clock.h"

namespace reflexd {

// What an item needs to wait in a FairQueue.
template <typename Item>
struct QueueLink {
  Item* next = nullptr;
  Duration cost{};
};

// A queue for each token's name, served in turns. It borrows its items, which
// have a member `QueueLink<Item> link`, and allocates only for a new name. Not
// thread-safe.
template <typename Item>
class FairQueue {
 public:
  bool empty() const { return first_ == nullptr; }
  Duration cost() const { return cost_; }

  // About how much would run before a new item of that name, if a turn takes
  // up to `turn`.
  Duration CostAhead(absl::string_view name, Duration turn) {
    const Line& line = LineOf(name);
    const int others = waiting_ - (line.head != nullptr ? 1 : 0);
    return std::min(cost_, line.cost + others * (line.cost + turn));
  }

  void PushBack(absl::string_view name, Item& item) {
    Line& line = Join(name, item);
    item.link.next = nullptr;
    (line.head == nullptr ? line.head : line.tail->link.next) = &item;
    line.tail = &item;
  }

  void PushFront(absl::string_view name, Item& item) {
    Line& line = Join(name, item);
    item.link.next = line.head;
    if (line.head == nullptr) line.tail = &item;
    line.head = &item;
  }

  // The next item of the name whose turn it is. The queue must not be empty.
  // With `room` or more in cost, the item ends that name's turn.
  Item& Pop(Duration room) {
    Line& line = *first_;
    Item& item = *line.head;
    line.head = item.link.next;
    line.cost -= item.link.cost;
    cost_ -= item.link.cost;
    if (line.head == nullptr || item.link.cost >= room) {
      first_ = line.next;
      --waiting_;
      if (line.head != nullptr) Await(line);
    }
    return item;
  }

 private:
  struct Line {
    Item* head = nullptr;
    Item* tail = nullptr;
    Duration cost{};
    Line* next = nullptr;  // Whose turn comes after this one's.
  };

  Line& LineOf(absl::string_view name) {
    const std::string_view key(name.data(), name.size());
    const auto found = lines_.find(key);
    return found != lines_.end() ? found->second : lines_[std::string(key)];
  }

  Line& Join(absl::string_view name, const Item& item) {
    Line& line = LineOf(name);
    if (line.head == nullptr) Await(line);
    line.cost += item.link.cost;
    cost_ += item.link.cost;
    return line;
  }

  void Await(Line& line) {
    line.next = nullptr;
    (first_ == nullptr ? first_ : last_->next) = &line;
    last_ = &line;
    ++waiting_;
  }

  std::map<std::string, Line, std::less<>> lines_;
  Line* first_ = nullptr;
  Line* last_ = nullptr;
  int waiting_ = 0;  // Lines that have items.
  Duration cost_{};
};

}  // namespace reflexd
