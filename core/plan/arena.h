#pragma once

#include <cstdint>
#include <map>

namespace reflexd {

// Hands out offsets in a buffer that does not exist yet, reusing the space of
// values that are no longer needed.
class ArenaLayout {
 public:
  explicit ArenaLayout(int64_t alignment) : alignment_(alignment) {}

  // Returns the lowest offset with room.
  int64_t Reserve(int64_t size);
  void Release(int64_t offset) { reserved_.erase(offset); }

  // The size that the buffer needs.
  int64_t peak() const { return peak_; }

 private:
  int64_t alignment_;
  std::map<int64_t, int64_t> reserved_;  // From a start to its end.
  int64_t peak_ = 0;
};

}  // namespace reflexd
