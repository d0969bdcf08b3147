#pragma once

#include <array>
#include <cstdint>

#include "absl/status/statusor.h"

namespace reflexd {

// A device's own way to run one cell over whole sequences that have no resets.
// Its work is in order with that of the Engine that made it, and it must not
// outlive that. Addresses are the device's. Sequences are time-major, and all
// but `last_c` start a multiple of kArenaAlignment into their allocation.
class Recurrence {
 public:
  // In the order of ops::Cell: both weights, and then both biases. They lie
  // at the same addresses in every pass, and so do their totals.
  using Parameters = std::array<float*, 4>;

  // The input sequence and the states before it, or their gradients.
  struct Inputs {
    float* x = nullptr;
    float* h = nullptr;
    float* c = nullptr;  // Null for a GRU, like `last_c`.
  };

  struct Pass {
    int64_t steps = 0;
    int64_t rows = 0;
    Parameters parameters = {};
    Inputs inputs;
    float* y = nullptr;  // h after each step.
    float* last_c = nullptr;
  };

  virtual ~Recurrence() = default;

  // False if it leaves this pass to the caller, to run step by step.
  virtual absl::StatusOr<bool> Forward(const Pass& pass) = 0;

  // At most once after a Forward that ran, with all of that pass unchanged.
  // Writes `gradients`, whose x may be null, and adds to each of `totals` that
  // is not null.
  virtual absl::Status Backward(float* dy, const Inputs& gradients,
                                const Parameters& totals) = 0;
};

}  // namespace reflexd
