#pragma once

// The step table of the API, as a pure function.

#include <cstdint>
#include <optional>

#include "absl/status/status.h"

namespace reflexd {

// Why the stored state may not be the one that a row's robot last saw.
enum class Doubt {
  kNone,
  kOtherMark,
  // The rest is for rows without a mark.
  kTakenOver,    // Another client has opened the session since.
  kCopied,       // It comes from a copy of the store, or of a first step.
  kMoved,        // It comes from another server, and the row has no number.
  kOtherStream,  // It may have stepped elsewhere, and the row has no number.
  kUnconfirmed,  // It may have stepped on a replica that cannot be asked.
  kAfterOutage,  // It may have done so while the store was out of reach.
};

struct StepFacts {
  std::optional<uint64_t> last;    // The session's last step; unset if unknown.
  std::optional<uint64_t> number;  // The row's, if it has one.
  bool repeats_last = false;       // It has the fingerprint that `last` had.
  bool reset = false;
  std::optional<uint64_t> token_step;  // The step that its state follows.
  // Whether it may open a session without a reset or a token, as step 0.
  bool may_open = true;
  Doubt doubt = Doubt::kNone;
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
  kDoubtful,
  kTokenNotEarlier,
  kOutOfNumbers,
};

struct Ruling {
  Verdict verdict = Verdict::kContinue;
  uint64_t step = 0;      // The row's number, given or taken.
  uint64_t expected = 0;  // The lowest number that would run.

  bool accepted() const { return verdict <= Verdict::kContinue; }
  bool numbered_wrongly() const {
    return verdict == Verdict::kBehind || verdict == Verdict::kAhead ||
           verdict == Verdict::kTokenNotEarlier;
  }
};

Ruling RuleOn(const StepFacts& facts);

// OK for an accepted row.
absl::Status RefusalFor(const StepFacts& facts, const Ruling& ruling);

}  // namespace reflexd
