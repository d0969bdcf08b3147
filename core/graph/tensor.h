#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace reflexd {

// Row-major dimensions. In a graph a shape describes one row: the batch axis
// is implicit and first.
using Shape = std::vector<int64_t>;

inline constexpr int kMaxRank = 8;

// For shapes that have been checked.
int64_t ElementCount(absl::Span<const int64_t> shape);

// For shapes from outside: refuses a rank above kMaxRank, a dimension below 1
// and more than `limit` elements, without overflowing.
absl::StatusOr<int64_t> CheckedElementCount(absl::Span<const int64_t> shape,
                                            int64_t limit);

// "[3, 22]".
std::string ShapeText(absl::Span<const int64_t> shape);

struct Tensor {
  Shape shape;
  std::vector<float> values;

  static Tensor Filled(Shape shape, float value);
  bool operator==(const Tensor&) const = default;
};

// The index of the first NaN or infinity.
std::optional<int64_t> FindNonFinite(absl::Span<const float> values);

}  // namespace reflexd
