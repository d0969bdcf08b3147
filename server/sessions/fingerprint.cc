#include "server/sessions/fingerprint.h"

#include <xxhash.h>

namespace reflexd {

Fingerprint Fingerprint::Of(const void* data, size_t bytes, uint64_t seed) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(data, bytes, seed);
  return {hash.low64, hash.high64};
}

}  // namespace reflexd
