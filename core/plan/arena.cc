#include "core/plan/arena.h"

#include <algorithm>

namespace reflexd {

int64_t ArenaLayout::Reserve(int64_t size) {
  size = (size + alignment_ - 1) / alignment_ * alignment_;
  int64_t offset = 0;
  for (const auto& [start, end] : reserved_) {
    if (start - offset >= size) break;
    offset = end;
  }
  reserved_[offset] = offset + size;
  peak_ = std::max(peak_, offset + size);
  return offset;
}

}  // namespace reflexd
