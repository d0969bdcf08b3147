#include "core/graph/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace reflexd {

int64_t ElementCount(absl::Span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t dimension : shape) count *= dimension;
  return count;
}

absl::StatusOr<int64_t> CheckedElementCount(absl::Span<const int64_t> shape,
                                            int64_t limit) {
  if (shape.size() > kMaxRank) {
    return Invalid("a shape has %d axes; the limit is %d", shape.size(),
                   kMaxRank);
  }
  int64_t count = 1;
  for (const int64_t dimension : shape) {
    if (dimension < 1) {
      return Invalid("shape %s has a dimension below 1", ShapeText(shape));
    }
    if (dimension > limit / count) {
      return Invalid("shape %s has more than the limit of %d values",
                     ShapeText(shape), limit);
    }
    count *= dimension;
  }
  return count;
}

std::string ShapeText(absl::Span<const int64_t> shape) {
  constexpr size_t kShown = 2 * kMaxRank;
  return absl::StrFormat("[%s%s]",
                         absl::StrJoin(shape.subspan(0, kShown), ", "),
                         shape.size() > kShown ? ", ..." : "");
}

Tensor Tensor::Filled(Shape shape, float value) {
  std::vector<float> values(ElementCount(shape), value);
  return {std::move(shape), std::move(values)};
}

std::optional<int64_t> FindNonFinite(absl::Span<const float> values) {
  // Every request passes through here, so clean blocks are skipped by a loop
  // that the compiler vectorizes.
  constexpr size_t kBlock = 16;
  constexpr uint32_t kExponent = 0x7f800000;
  size_t i = 0;
  for (; i + kBlock <= values.size(); i += kBlock) {
    const float* block = values.data() + i;
    uint32_t found = 0;
    for (size_t j = 0; j < kBlock; ++j) {
      found |= static_cast<uint32_t>(
          (std::bit_cast<uint32_t>(block[j]) & kExponent) == kExponent);
    }
    if (found != 0) break;
  }
  for (; i < values.size(); ++i) {
    if (!std::isfinite(values[i])) return i;
  }
  return std::nullopt;
}

}  // namespace reflexd
