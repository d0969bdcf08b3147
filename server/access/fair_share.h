#pragma once

#include <cstdint>

namespace reflexd {

// Whether a name that holds `held` of some resource may take `wanted` more,
// when all names together hold `total` of `limit`.
//
// A name must leave free a sixteenth of what it holds. So a lone name can use
// 94% of the limit, there is always room for a name that holds little, and
// names that keep asking tend towards equal shares as they give back.
constexpr bool FitsFairShare(int64_t limit, int64_t total, int64_t held,
                             int64_t wanted) {
  return limit - total - wanted >= (held + wanted) / 16;
}

}  // namespace reflexd
