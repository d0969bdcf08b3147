#include "server/experience/used_steps.h"

#include <algorithm>
#include <utility>

#include "core/base/give_way.h"

namespace reflexd {
namespace {

// An id can be used again, with numbers that start over. A life is one such
// use. Within it the numbers give the order, which replicas' clocks may not.
struct Life {
  std::vector<LoggedStep> steps;
  uint64_t highest = 0;
  const RunEvent* close = nullptr;
};

// Whether both went on from the same step. The robot cannot have used both,
// unless it went back to a state that it had saved.
bool AreRivals(const LoggedStep& a, const LoggedStep& b) {
  if (a.run->head.marked && b.run->head.marked)
    return a.earlier_mark() == b.earlier_mark();
  return a.earlier_step() && a.earlier_step() == b.earlier_step();
}

bool BelongsTo(const Life& life, const LoggedStep& step) {
  if (step.index > 0) return true;
  if (life.close != nullptr) return false;
  if (step.number() > life.highest) return true;
  if (step.run->head.marked) {
    return std::any_of(life.steps.rbegin(), life.steps.rend(),
                       [&](const LoggedStep& other) {
                         return step.Follows(other) || AreRivals(step, other);
                       });
  }
  if (step.from_token()) return step.number() == life.highest;
  return step.earlier_step() && !step.entry().started;
}

// `steps` and `closes` are in the order of their times.
std::vector<Life> SplitIntoLives(absl::Span<const LoggedStep> steps,
                                 absl::Span<const RunEvent* const> closes) {
  std::vector<Life> lives;
  const auto close_until = [&](int64_t time) {
    for (; !closes.empty() && closes[0]->time < time; closes.remove_prefix(1)) {
      // A robot can close before its first step has arrived.
      if (lives.empty() || (lives.back().close != nullptr &&
                            lives.back().close->mark != closes[0]->mark))
        lives.emplace_back();
      if (lives.back().close == nullptr) lives.back().close = closes[0];
    }
  };
  for (const LoggedStep& step : steps) {
    close_until(step.time());
    if (lives.empty() || !BelongsTo(lives.back(), step)) lives.emplace_back();
    Life& life = lives.back();
    life.steps.push_back(step);
    life.highest = std::max(life.highest, step.number());
    GiveWay();
  }
  close_until(std::numeric_limits<int64_t>::max());
  return lives;
}

// A step that two replicas ran has the same number and mark on both.
void OrderAndDropCopies(Life& life) {
  std::ranges::stable_sort(life.steps, {}, &LoggedStep::number);
  std::vector<LoggedStep> distinct;
  size_t first = 0;  // Of those with the same number.
  for (const LoggedStep& step : life.steps) {
    if (distinct.empty() || distinct.back().number() != step.number())
      first = distinct.size();
    if (std::ranges::count(absl::MakeSpan(distinct).subspan(first), step.mark(),
                           &LoggedStep::mark) == 0)
      distinct.push_back(step);
  }
  life.steps = std::move(distinct);
}

// Each report goes to the latest step before it that it can be about. Of two
// copies of a report, the first counts.
void AttachReports(absl::Span<const RunEvent* const> reports,
                   std::vector<Life>& lives) {
  if (reports.empty()) return;
  std::vector<LoggedStep*> by_number;
  for (Life& life : lives) {
    for (LoggedStep& step : life.steps) by_number.push_back(&step);
  }
  std::ranges::stable_sort(by_number, {}, &LoggedStep::number);
  for (const RunEvent* report : reports) {
    const auto first = std::ranges::lower_bound(by_number, report->step, {},
                                                &LoggedStep::number);
    const auto end = std::ranges::upper_bound(by_number, report->step, {},
                                              &LoggedStep::number);
    const auto fits = [&](const LoggedStep* step) {
      return report->mark == 0 || report->mark == step->mark();
    };
    const auto later = std::ranges::upper_bound(first, end, report->time, {},
                                                &LoggedStep::time);
    LoggedStep* about = nullptr;
    for (auto at = later; about == nullptr && at != first;) {
      if (fits(*--at)) about = *at;
    }
    // A later step can be the one if its replica's clock is ahead.
    if (about == nullptr && later != end && report->mark != 0 && fits(*later))
      about = *later;
    if (about != nullptr && about->report == nullptr) about->report = report;
    GiveWay();
  }
}

// Whether the robot had closed its session in the state that `step` went on
// from.
bool IsBeyond(const RunEvent* close, const LoggedStep& step) {
  return close != nullptr && step.run->head.marked &&
         close->mark == step.earlier_mark();
}

// A step that was given up on, or a copy of one, can arrive after the close and
// open the session again, although its robot has gone.
bool IsLeftOver(const Life& ended, const LoggedStep& step) {
  if (ended.close == nullptr || !step.run->head.marked) return false;
  return IsBeyond(ended.close, step) ||
         std::ranges::any_of(ended.steps, [&](const LoggedStep& other) {
           return other.run->head.marked && AreRivals(step, other);
         });
}

// `earlier` is the life before, if there is one.
void AppendUsed(const Life& life, const Life* earlier,
                std::vector<LoggedStep>& used) {
  for (absl::Span<const LoggedStep> left = life.steps; !left.empty();) {
    size_t count = 1;
    while (count < left.size() && AreRivals(left[0], left[count])) ++count;
    const absl::Span<const LoggedStep> rivals = left.first(count);
    left.remove_prefix(count);

    // A robot that tries again with the same input gets the same mark, so a
    // mark vouches only for the latest rival that has it.
    const auto vouched = std::find_if(
        rivals.rbegin(), rivals.rend(), [&](const LoggedStep& step) {
          return left.empty()
                     ? life.close != nullptr && life.close->mark == step.mark()
                     : left[0].Follows(step);
        });
    const size_t before = used.size();
    for (const LoggedStep& step : rivals) {
      if (step.report != nullptr ||
          (vouched != rivals.rend() && &step == &*vouched))
        used.push_back(step);
    }
    if (used.size() > before) {
      earlier = nullptr;  // A robot has the session again.
      continue;
    }
    const LoggedStep& latest = rivals.back();
    if (left.empty() && IsBeyond(life.close, latest)) continue;
    if (earlier != nullptr && IsLeftOver(*earlier, latest)) continue;
    used.push_back(latest);
    earlier = nullptr;
  }
}

}  // namespace

std::vector<LoggedStep> UsedSteps(absl::Span<const LoggedRun> runs) {
  std::vector<LoggedStep> steps;
  std::vector<const RunEvent*> reports;
  std::vector<const RunEvent*> closes;
  for (const LoggedRun& run : runs) {
    for (uint32_t i = 0; i < run.steps.size(); ++i) steps.push_back({&run, i});
    for (const RunEvent& event : run.events) {
      if (!event.closes) reports.push_back(&event);
      // A close without a mark may be an operator's, after which a robot goes
      // on.
      if (event.closes && event.mark != 0) closes.push_back(&event);
    }
  }
  std::ranges::stable_sort(steps, {}, &LoggedStep::time);
  std::ranges::stable_sort(reports, {}, &RunEvent::time);
  std::ranges::stable_sort(closes, {}, &RunEvent::time);

  std::vector<Life> lives = SplitIntoLives(steps, closes);
  for (Life& life : lives) OrderAndDropCopies(life);
  AttachReports(reports, lives);
  steps.clear();
  const Life* earlier = nullptr;
  for (const Life& life : lives)
    AppendUsed(life, std::exchange(earlier, &life), steps);
  return steps;
}

}  // namespace reflexd
