#include "tests/cuda/emulator/address_space.h"

#include <cstdlib>
#include <cstring>

#include "core/base/mutex.h"

namespace reflexd::emulator {
namespace {

constexpr int kOffsetBits = 36;
constexpr uint64_t kRegionCount = uint64_t{1} << 16;
constexpr uint64_t kBase = uint64_t{1} << 54;
// A region starts in the middle of its addresses, so that one just before it is
// its own too, whichever region it is.
constexpr int64_t kMargin = int64_t{1} << (kOffsetBits - 1);

// An entry changes only while nothing valid points into it, so reading takes no
// lock.
Region regions[kRegionCount];
Mutex mutex;
// Goes round, so that a stale address stays invalid for long.
uint64_t next_region ABSL_GUARDED_BY(mutex) = 0;

uint64_t IndexOf(const void* address) {
  return (reinterpret_cast<uintptr_t>(address) - kBase) >> kOffsetBits;
}

}  // namespace

void* NewRegion(Space space, int64_t bytes) {
  const Region region{
      space, bytes, static_cast<char*>(std::malloc(bytes)),
      static_cast<Stamp*>(std::calloc(bytes / 4 + 1, sizeof(Stamp)))};
  std::memset(region.data, 0xff, bytes);
  const MutexLock lock(mutex);
  for (uint64_t tries = 0; tries < kRegionCount; ++tries) {
    const uint64_t index = next_region++ % kRegionCount;
    if (regions[index].space != Space::kUnused) continue;
    regions[index] = region;
    return reinterpret_cast<void*>(kBase + (index << kOffsetBits) + kMargin);
  }
  std::abort();
}

void DeleteRegion(const void* address) {
  const MutexLock lock(mutex);
  Region& region = regions[IndexOf(address)];
  std::free(region.data);
  std::free(region.stamps);
  region = {};
}

Place Locate(const void* address, int64_t bytes) {
  if (!IsDeviceAddress(address)) return {};
  const Region& region = regions[IndexOf(address)];
  const int64_t offset =
      reinterpret_cast<intptr_t>(address) % (2 * kMargin) - kMargin;
  if (offset < 0 || offset + bytes > region.bytes) return {};
  return {&region, offset};
}

bool IsDeviceAddress(const void* address) {
  return IndexOf(address) < kRegionCount;
}

}  // namespace reflexd::emulator
