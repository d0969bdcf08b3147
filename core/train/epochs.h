#pragma once

#include <cstdint>
#include <vector>

#include "core/train/trainer.h"

namespace reflexd {

// Deals a dataset out to a trainer. A step's batches follow from its number
// alone, so a trainer that has resumed gets those that it would have got. It
// borrows the dataset.
class Epochs {
 public:
  struct Options {
    int64_t batch_size = 32;
    int64_t window = 1;
    int64_t accumulate = 1;  // Batches in a step.
    double validation_share = 0;
    bool shuffle = true;
    uint64_t seed = 0;
    // Leaves out a last batch of one row, which batch norm cannot train on.
    bool drop_lone_row = false;
  };

  static absl::StatusOr<Epochs> Create(const Dataset& data,
                                       const Options& options);

  int64_t steps_per_epoch() const {
    return (batches_ + options_.accumulate - 1) / options_.accumulate;
  }
  // The sequences that are never trained on.
  const std::vector<int64_t>& held_out() const { return held_out_; }

  absl::StatusOr<Trainer::Report> Step(Trainer& trainer);

 private:
  Epochs(const Dataset& data, const Options& options)
      : data_(&data), options_(options) {}

  const Dataset* data_;
  Options options_;
  std::vector<int64_t> trained_;
  std::vector<int64_t> held_out_;
  int64_t windows_ = 0;  // In a sequence.
  int64_t batches_ = 0;  // In an epoch.
  int64_t epoch_ = -1;   // That `order_` is for.
  std::vector<int64_t> order_;
};

}  // namespace reflexd
