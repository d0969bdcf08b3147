#pragma once

// A session's state as the client keeps it. Little-endian:
//
//   "RXS", format version (1 byte) | state size in floats (4)
//   step (8) | number of the model version (8)
//   the first 16 bytes of the weights' digest | fingerprint of the session id
//   the state, as floats
//   fingerprint of all that comes before

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace reflexd {

struct StateToken {
  static constexpr int64_t kOverheadBytes = 72;

  uint64_t step = 0;  // The one that made this state.
  // Picks among versions with the same weights. Replicas may number otherwise.
  uint64_t version = 0;
  std::string digest_prefix;  // In hex.
  std::vector<float> state;

  // Refuses a damaged or newer token, and another session's.
  static absl::StatusOr<StateToken> Decode(absl::string_view bytes,
                                           absl::string_view session);
};

void EncodeStateToken(absl::string_view session, uint64_t step,
                      uint64_t version, absl::string_view digest,
                      absl::Span<const float> state, std::string& bytes);

}  // namespace reflexd
