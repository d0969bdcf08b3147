#pragma once

// Free of library headers but the C library's, so that device code can include
// it.

#include <cmath>
#include <cstdint>

#include "core/ops/function.h"

namespace reflexd {

// One step of SGD, Adam or AdamW, in a single pass over the weights. Addresses
// are the device's.
struct WeightUpdate {
  // For weight number `i`, through load(address) and store(address, value).
  template <typename Load, typename Store>
  REFLEXD_HOST_DEVICE void Apply(int64_t i, Load load, Store store) const {
    const float weight = load(weights + i) * kept;
    const float gradient = fmaf(weight, decay, load(gradients + i) * scale);
    float step = gradient;
    if (means != nullptr) {
      step = fmaf(load(means + i), mean_decay, gradient * mean_gain);
      store(means + i, step);
    }
    if (squares != nullptr) {
      const float square = fmaf(load(squares + i), square_decay,
                                gradient * (gradient * square_gain));
      store(squares + i, square);
      step /= fmaf(sqrtf(square), correction, epsilon);
    }
    store(weights + i, fmaf(step, rate, weight));
  }

  int64_t size = 0;  // A multiple of kArenaAlignment.
  float* weights = nullptr;
  const float* gradients = nullptr;
  float* means = nullptr;    // Null for SGD without momentum.
  float* squares = nullptr;  // Null for SGD.

  float scale = 1;  // Of the gradients.
  float kept = 1;   // AdamW's weight decay.
  float decay = 0;  // The others'.
  float mean_decay = 0;
  float mean_gain = 1;
  float square_decay = 0;
  float square_gain = 1;
  float correction = 1;  // Of the bias in the squares' root.
  float epsilon = 0;
  float rate = 0;  // Negative, and corrected for the bias in the means.
};

}  // namespace reflexd
