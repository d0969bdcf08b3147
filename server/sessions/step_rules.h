#pragma once

// The step table of the API, as a pure function.

#include <cstdint>
#include <optional>

#include "absl/status/status.h"

namespace reflexd {

struct StepFacts {
  std::optional<uint64_t> last;    // The session's last step; unset if unknown.
  std::optional<uint64_t> number;  // The row's, if it has one.
  bool repeats_last = false;       // Same input, reset and state as `last` had.
  bool reset = false;
  std::optional<uint64_t> token_step;  // The step that its state follows.
  bool may_open = true;  // Whether step 0 opens a session without a reset.
};

enum class Verdict {
  kRetry,
  kRestart,   // Runs from the initial state.
  kResume,    // Runs from the token's state.
  kContinue,  // Runs from the stored state.
  // Refusals come last.
  kBehind,
  kAhead,
  kLost,
  kTokenNotEarlier,
  kOutOfNumbers,
};

struct Ruling {
  Verdict verdict = Verdict::kContinue;
  uint64_t step = 0;      // The row's number, given or taken.
  uint64_t expected = 0;  // The lowest number that would run.

  bool accepted() const { return verdict <= Verdict::kContinue; }
};

Ruling RuleOn(const StepFacts& facts);

// OK for an accepted row.
absl::Status RefusalFor(const Ruling& ruling);

}  // namespace reflexd
