#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/arrays/array.h"

namespace reflexd::arrays {

struct Moments {
  double count = 0;
  std::vector<double> mean;
  std::vector<double> variance;  // Unbiased, and 0 for one row.
};

// Of the rows of `samples`, which is [..., features], or [rows] for one
// feature. A value that is not a finite 32-bit number is refused.
absl::StatusOr<Moments> ComputeMoments(const Array& samples, int64_t features);

}  // namespace reflexd::arrays
