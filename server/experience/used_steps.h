#pragma once

// Which of a session's logged steps its robot used, and in what order.

#include <vector>

#include "server/experience/step_blocks.h"

namespace reflexd {

// A step of a run, with its report.
struct LoggedStep {
  const LoggedRun* run = nullptr;
  uint32_t index = 0;
  const RunEvent* report = nullptr;

  const RunStep& entry() const { return run->steps[index]; }
  int64_t time() const { return entry().time; }
  uint64_t number() const { return run->head.first_step + index; }
  uint32_t mark() const { return entry().mark; }
  bool from_token() const { return index == 0 && run->head.from_token; }
  // These two are of the step that it went on from, as in RunHead.
  uint32_t earlier_mark() const {
    return index == 0 ? run->head.earlier_mark : run->steps[index - 1].mark;
  }
  std::optional<uint64_t> earlier_step() const {
    return index == 0 ? run->head.earlier_step : std::optional(number() - 1);
  }

  // Whether it went on from `step`, and so from the state that `step` left.
  bool Follows(const LoggedStep& step) const {
    if (number() <= step.number()) return false;
    return earlier_mark() != 0
               ? earlier_mark() == step.mark()
               : from_token() && earlier_step() == step.number();
  }
};

// `runs` are one session's, from any replicas and in any order. The result
// points into them. It leaves out the second copy of a step, and a step that
// the robot went on or closed without. The latest step counts as used until
// then.
std::vector<LoggedStep> UsedSteps(absl::Span<const LoggedRun> runs);

}  // namespace reflexd
