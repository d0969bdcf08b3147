#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "core/base/random.h"

namespace reflexd::learn {

// Deals some items out in batches, shuffled anew for each epoch. All batches
// have one size, so an epoch's last may repeat some items of the one before.
template <typename Item>
class Minibatches {
 public:
  Minibatches() = default;
  Minibatches(std::vector<Item> items, int64_t batch, int64_t epochs,
              uint64_t seed)
      : items_(std::move(items)),
        batch_(std::min<int64_t>(batch, std::ssize(items_))),
        epochs_left_(epochs),
        random_(seed) {}

  bool starts_epoch() const { return dealt_ == 0; }
  bool is_over() const { return epochs_left_ <= 0; }

  // It goes on dealing when it is over.
  absl::Span<const Item> Next() {
    const int64_t count = std::ssize(items_);
    for (int64_t i = count - 1; dealt_ == 0 && i > 0; --i)
      std::swap(items_[i], items_[random_.Below(i + 1)]);
    const int64_t end = dealt_ = std::min(dealt_ + batch_, count);
    // A few items that are left over wait for another epoch.
    if (4 * (count - end) < batch_) {
      dealt_ = 0;
      --epochs_left_;
    }
    return absl::MakeConstSpan(items_).subspan(end - batch_, batch_);
  }

 private:
  std::vector<Item> items_;
  int64_t batch_ = 0;
  int64_t epochs_left_ = 0;
  int64_t dealt_ = 0;
  Random random_{0};
};

}  // namespace reflexd::learn
