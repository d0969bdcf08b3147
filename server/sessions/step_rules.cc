#include "server/sessions/step_rules.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

absl::Status StateIsGone(absl::string_view why) {
  return absl::NotFoundError(
      absl::StrCat(why,
                   "; to start an episode, add \"resets\":[true], or to go "
                   "on, send its state token"));
}

absl::Status RefusalFor(Doubt doubt) {
  switch (doubt) {
    case Doubt::kOtherMark:
      return StateIsGone("the state here is not the one that its mark names");
    case Doubt::kTakenOver:
      return StateIsGone(
          "another client has opened a session with this id since its last "
          "step");
    case Doubt::kCopied:
      return StateIsGone(
          "its state comes from a copy of the store, or its first step has run "
          "on two versions, so without a mark it may not be the robot's");
    case Doubt::kMoved:
      return StateIsGone(
          "it has been through a restart or a move, and without a number its "
          "state may be out of date");
    case Doubt::kOtherStream:
      return absl::FailedPreconditionError(
          "its last step did not come on this stream, so this server's copy "
          "may be out of date; start it again, or number its steps");
    case Doubt::kUnconfirmed:
      return absl::UnavailableError(
          "the database cannot tell just now whether it has stepped on another "
          "replica; send this again, or send its mark or its state token");
    case Doubt::kAfterOutage:
      return StateIsGone(
          "it may have stepped on another replica while the database was out "
          "of reach, and without a mark there is no telling");
    case Doubt::kNone:
      break;
  }
  return absl::OkStatus();
}

}  // namespace

Ruling RuleOn(const StepFacts& facts) {
  using enum Verdict;
  const uint64_t next = facts.last ? *facts.last + 1 : 0;
  const uint64_t expected =
      facts.token_step ? std::max(next, *facts.token_step + 1) : next;
  const uint64_t step = facts.number.value_or(expected);
  const auto verdict = [&] {
    // A reset or a token says by itself which state the row runs on.
    const bool doubtful =
        facts.doubt != Doubt::kNone && !facts.reset && !facts.token_step;
    if (step == facts.last && facts.repeats_last) {
      // The fingerprint covers the mark, which names the state before.
      return doubtful && facts.doubt != Doubt::kOtherMark ? kDoubtful : kRetry;
    }
    if (step < next) return kBehind;
    // It never runs, so `next` never wraps.
    if (step == std::numeric_limits<uint64_t>::max()) return kOutOfNumbers;
    if (facts.reset) return kRestart;
    if (facts.token_step) {
      return step > *facts.token_step ? kResume : kTokenNotEarlier;
    }
    if (!facts.last) return step == 0 && facts.may_open ? kRestart : kLost;
    if (step != next) return kAhead;
    return doubtful ? kDoubtful : kContinue;
  };
  return {verdict(), step, expected};
}

absl::Status RefusalFor(const StepFacts& facts, const Ruling& ruling) {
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
      return StateIsGone(absl::StrCat(
          facts.number ? absl::StrCat("step ", ruling.step) : "it",
          " has no state to go on from: the session is new, expired, was "
          "closed or is on another server"));
    case Verdict::kDoubtful:
      return RefusalFor(facts.doubt);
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
