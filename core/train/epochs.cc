#include "core/train/epochs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>

#include "core/base/random.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

// Unlike std::shuffle, the same with every standard library.
void Shuffle(std::vector<int64_t>& items, Random random) {
  for (int64_t i = std::ssize(items) - 1; i > 0; --i) {
    std::swap(items[i], items[random.Below(i + 1)]);
  }
}

}  // namespace

absl::StatusOr<Epochs> Epochs::Create(const Dataset& data,
                                      const Options& options) {
  const double share = options.validation_share;
  if (!(share >= 0 && share < 1)) {
    return Invalid(
        "the validation share must be at least 0 and below 1, not %g", share);
  }
  const int64_t count = data.sequences();
  const int64_t held =
      share == 0 ? 0
                 : std::max<int64_t>(
                       std::llround(share * static_cast<double>(count)), 1);
  if (held >= count) {
    return Invalid(
        "a validation share of %g leaves none of %d sequences to train on",
        share, count);
  }
  Epochs epochs(data, options);
  std::vector<int64_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (options.shuffle && held > 0) Shuffle(all, Random(options.seed, "split"));
  epochs.trained_.assign(all.begin(), all.end() - held);
  epochs.held_out_.assign(all.end() - held, all.end());

  int64_t used = count - held;
  const bool one_step_left =
      options.window == 1 || data.steps() % options.window == 1;
  if (options.drop_lone_row && one_step_left &&
      (used % options.batch_size == 1 || options.batch_size == 1)) {
    used = options.batch_size == 1 ? 0 : used - 1;
  }
  if (used == 0) {
    return Invalid(
        "batch norm cannot train on batches of one row; use larger ones, or "
        "freeze it");
  }
  epochs.windows_ = (data.steps() + options.window - 1) / options.window;
  epochs.batches_ =
      (used + options.batch_size - 1) / options.batch_size * epochs.windows_;
  return epochs;
}

absl::StatusOr<Trainer::Report> Epochs::Step(Trainer& trainer) {
  const int64_t epoch = trainer.steps() / steps_per_epoch();
  if (epoch != std::exchange(epoch_, epoch)) {
    order_ = trained_;
    if (options_.shuffle)
      Shuffle(order_, Random(options_.seed, std::to_string(epoch)));
  }
  const int64_t first =
      trainer.steps() % steps_per_epoch() * options_.accumulate;
  for (int64_t i = first; i < std::min(first + options_.accumulate, batches_);
       ++i) {
    const auto sequences = absl::MakeConstSpan(order_).subspan(
        i / windows_ * options_.batch_size, options_.batch_size);
    const int64_t window = i % windows_;
    RETURN_IF_ERROR(trainer.Accumulate(
        data_->Take(sequences, window * options_.window, options_.window),
        window > 0));
  }
  return trainer.Step();
}

}  // namespace reflexd
