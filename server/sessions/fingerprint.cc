#include "server/sessions/fingerprint.h"

// Each row of each step is hashed, and a call costs as much as the hash.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reflexd {

Fingerprint Fingerprint::Of(const void* data, size_t bytes, uint64_t seed) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(data, bytes, seed);
  return {hash.low64, hash.high64};
}

}  // namespace reflexd
