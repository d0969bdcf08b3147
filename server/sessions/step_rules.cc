#include "server/sessions/step_rules.h"

#include <algorithm>
#include <limits>

#include "core/base/status.h"

namespace reflexd {

Ruling RuleOn(const StepFacts& facts) {
  using enum Verdict;
  const uint64_t next = facts.last ? *facts.last + 1 : 0;
  const uint64_t expected =
      facts.token_step ? std::max(next, *facts.token_step + 1) : next;
  const uint64_t step = facts.number.value_or(expected);
  const auto verdict = [&] {
    if (step == facts.last && facts.repeats_last) return kRetry;
    if (step < next) return kBehind;
    // It never runs, so `next` never wraps.
    if (step == std::numeric_limits<uint64_t>::max()) return kOutOfNumbers;
    if (facts.reset) return kRestart;
    if (facts.token_step) {
      return step > *facts.token_step ? kResume : kTokenNotEarlier;
    }
    if (facts.last) return step == next ? kContinue : kAhead;
    return step == 0 && facts.may_open ? kRestart : kLost;
  };
  return {verdict(), step, expected};
}

absl::Status RefusalFor(const Ruling& ruling) {
  switch (ruling.verdict) {
    case Verdict::kBehind:
      return absl::FailedPreconditionError(absl::StrFormat(
          "step %d is in the past, and only the last step can be sent again, "
          "with the same input; expected step %d, even for a reset",
          ruling.step, ruling.expected));
    case Verdict::kAhead:
      return absl::FailedPreconditionError(absl::StrFormat(
          "step %d would skip ahead; expected step %d, or a reset or a state",
          ruling.step, ruling.expected));
    case Verdict::kLost:
      return absl::NotFoundError(absl::StrFormat(
          "step %d has no state to go on from: the session expired, was closed "
          "or is on another server; send its state token or a reset",
          ruling.step));
    case Verdict::kTokenNotEarlier:
      return absl::FailedPreconditionError(absl::StrFormat(
          "step %d does not come after the step that made its state token; "
          "expected step %d or a later one",
          ruling.step, ruling.expected));
    case Verdict::kOutOfNumbers:
      return Invalid("step %d leaves no next number; use a new session",
                     ruling.step);
    case Verdict::kRetry:
    case Verdict::kRestart:
    case Verdict::kResume:
    case Verdict::kContinue:
      break;
  }
  return absl::OkStatus();
}

}  // namespace reflexd
