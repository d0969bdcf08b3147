#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/plan.h"

namespace reflexd {

struct SampleOptions {
  int64_t steps = 1;
  int64_t rows = 1;
  float spread = 1;
  float jitter = 0;  // Moves each draw by up to this share of itself.
};

// A tensor [steps, rows, ...] for each input port; the same at every call.
// Values lie within `spread` of zero or, where a Standardize reads the port,
// within that many standard deviations of its mean. A port of whole numbers
// gets those that it allows.
std::vector<Tensor> SampleInputs(const Plan& plan,
                                 const SampleOptions& options);

// `wanted`, or fewer where so many rows would take more than `work`
// multiply-adds or much memory. At least 1.
int64_t AffordableRows(const Plan& plan, int64_t wanted, int64_t work);

}  // namespace reflexd
