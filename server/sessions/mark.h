#pragma once

#include <cstdint>
#include <cstring>

#include "absl/numeric/int128.h"
#include "server/models/version.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {

// All that a step's new state follows from.
struct MarkCauses {
  const Version& version;
  const Fingerprint& request;
  uint64_t episode_steps = 0;  // With this one.
  bool started = false;
  uint32_t earlier_mark = 0;  // Unless the request names the state itself.
  uint32_t statistics = 0;
};

// The same steps give the same marks on any server, and any other steps give
// others.
inline uint32_t MarkOf(const MarkCauses& causes) {
  // The request and the weights are hashed already, so a multiply mixes enough.
  uint64_t mixed = 0;
  std::memcpy(&mixed, causes.version.digest().data(), sizeof(mixed));
  const auto mix = [&mixed](uint64_t cause) {
    const absl::uint128 product =
        absl::uint128(mixed ^ cause) * 0x9e3779b97f4a7c15;
    mixed = absl::Uint128High64(product) ^ absl::Uint128Low64(product);
  };
  mix(causes.episode_steps * 2 + (causes.started ? 1 : 0));
  mix(uint64_t{causes.earlier_mark} << 32 | causes.statistics);
  mix(causes.request.high);
  return Fingerprint{mixed + causes.request.low}.mark();
}

}  // namespace reflexd
