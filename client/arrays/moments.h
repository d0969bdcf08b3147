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
// feature. A value that is not a finite 32-bit number is refused. A `mask` has
// the leading axes of `samples`, and leaves out the rows where it is 0.
absl::StatusOr<Moments> ComputeMoments(const Array& samples, int64_t features,
                                       const Array* mask = nullptr);

}  // namespace reflexd::arrays
