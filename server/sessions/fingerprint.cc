#include "server/sessions/fingerprint.h"

#include <array>

// Each row of each step is hashed, and a call costs as much as the hash.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace reflexd {
namespace {

// Widens a piece at a time, which never leaves the nearest cache. It stays out
// of line, or plain steps would pay for its large frame.
[[gnu::noinline]] Fingerprint OfWidened(InputValues bytes, uint64_t seed) {
  std::array<float, 2048> piece;
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_128bits_reset_withSeed(&state, seed);
  for (size_t at = 0; at < bytes.size(); at += piece.size()) {
    const size_t count = std::min(piece.size(), bytes.size() - at);
    bytes.subspan(at, count).CopyTo(piece.data());
    XXH3_128bits_update(&state, piece.data(), count * sizeof(float));
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.low64, hash.high64};
}

}  // namespace

Fingerprint Fingerprint::Of(const void* data, size_t bytes, uint64_t seed) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(data, bytes, seed);
  return {hash.low64, hash.high64};
}

Fingerprint Fingerprint::OfValues(InputValues values, uint64_t seed) {
  return values.are_bytes() ? OfWidened(values, seed)
                            : Of(values.data(), values.size_in_bytes(), seed);
}

}  // namespace reflexd
