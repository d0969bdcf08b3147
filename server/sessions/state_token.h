#pragma once

// A session's state as the client keeps it. Little-endian:
//
//   "RXS", format version (1 byte) | state size in floats (4)
//   step (8) | number of the model version (8)
//   the first 16 bytes of the weights' digest | fingerprint of the session id
//   from format 2: ids of the uploaded and of the used statistics (4 each)
//                  | steps of the episode (8)
//   the state, as floats
//   in format 3, which is written only under a bound on change: the version's
//   ports_id (8) | the action's place among the outputs (4) | its size (4)
//   | the action, as floats
//   from format 2, if a log may follow and the used statistics are not the
//   uploaded ones: their Normalizers::values
//   fingerprint of all that comes before
//
// A client wraps a token in the log of its later steps:
//
//   "RXL", format version (1 byte) | steps (4) | bytes of the token (4)
//   the mark of the token's step (4) | the mark of the last logged step (4)
//   the token
//   for each step, its row of each input as floats, in the order of their names

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/models/state_origin.h"

namespace reflexd {

// The action that a robot was given, for the bound on the next one's change.
struct GivenAction {
  uint64_t ports_id = 0;
  uint32_t offset = 0;  // Among all outputs of a row.
  absl::Span<const float> values;
};

struct StateToken {
  static constexpr int64_t kOverheadBytes = 88;
  static constexpr int64_t kActionOverheadBytes = 16;
  static constexpr int64_t kMaxLoggedSteps = 64;

  struct Log {
    int64_t steps = 0;
    uint32_t first_mark = 0;
    uint32_t last_mark = 0;
    absl::string_view inputs;
  };

  // These two include the logged steps, and `state` does once they have run.
  uint64_t step = 0;
  uint64_t episode_steps = 0;
  std::vector<float> state;
  Log log;
  absl::string_view normalizers;
  // As in GivenAction. It is empty if unknown, as it is until a log has run.
  std::vector<float> action;
  uint64_t ports_id = 0;
  uint32_t action_offset = 0;

  // As in StateOrigin.
  std::string digest_prefix;
  uint64_t version = 0;
  uint32_t uploaded_statistics = 0;
  uint32_t statistics = 0;

  StateOrigin origin() const {
    return {digest_prefix, version, uploaded_statistics, statistics};
  }

  // Refuses a damaged or newer token, and another session's. The result borrows
  // from `bytes`.
  static absl::StatusOr<StateToken> Decode(absl::string_view bytes,
                                           absl::string_view session);
};

void EncodeStateToken(absl::string_view session, uint64_t step,
                      uint64_t episode_steps, const StateOrigin& origin,
                      absl::Span<const float> state, const GivenAction& action,
                      absl::Span<const float> normalizers, std::string& bytes);

}  // namespace reflexd
