#pragma once

// A session's state as the client keeps it. Little-endian:
//
//   "RXS", format version (1 byte) | state size in floats (4)
//   step (8) | number of the model version (8)
//   the first 16 bytes of the weights' digest | fingerprint of the session id
//   from format 2: ids of the uploaded and of the used statistics (4 each)
//                  | steps of the episode (8)
//   the state, as floats
//   fingerprint of all that comes before

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/models/state_origin.h"

namespace reflexd {

struct StateToken {
  static constexpr int64_t kOverheadBytes = 88;

  uint64_t step = 0;  // The one that made this state.
  uint64_t episode_steps = 0;
  std::vector<float> state;

  // As in StateOrigin.
  std::string digest_prefix;
  uint64_t version = 0;
  uint32_t uploaded_statistics = 0;
  uint32_t statistics = 0;

  StateOrigin origin() const {
    return {digest_prefix, version, uploaded_statistics, statistics};
  }

  // Refuses a damaged or newer token, and another session's.
  static absl::StatusOr<StateToken> Decode(absl::string_view bytes,
                                           absl::string_view session);
};

void EncodeStateToken(absl::string_view session, uint64_t step,
                      uint64_t episode_steps, const StateOrigin& origin,
                      absl::Span<const float> state, std::string& bytes);

}  // namespace reflexd
