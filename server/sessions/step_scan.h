#pragma once

#include "server/sessions/step_job.h"

namespace reflexd {

absl::Status CheckSessionId(absl::string_view id);

// Checks all that needs no session or version, and fills in the job's `scan`.
// It takes no lock. `active` only lends its elements' names to errors.
void ScanRequest(const Version& active, StepJob& job);

// A row's fingerprint is the sum of its mark's, its inputs' and the joints', if
// it has no reset and no token.
inline Fingerprint FingerprintOfMark(uint32_t mark) {
  return {.high = mark * uint64_t{0x9e3779b97f4a7c15}};
}
// A step whose version is keyed adds this. Other steps leave it out, so their
// logs suit a client with any key.
Fingerprint FingerprintOfNoise(const StepRequest& request);
inline uint64_t SeedOfInput(absl::string_view name, size_t inputs) {
  // A lone input's name is optional, so it must not count.
  return inputs == 1 ? 0 : Fingerprint::Of(name.data(), name.size()).low;
}

}  // namespace reflexd
