#include "server/sessions/outcomes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

bool FlagOf(absl::Span<const bool> flags, size_t row) {
  return !flags.empty() && flags[row];
}

bool Ends(const Report& report, size_t row) {
  return FlagOf(report.terminated, row) || FlagOf(report.truncated, row);
}

absl::Status CheckColumns(const Report& report, size_t rows) {
  struct Column {
    const char* name;
    size_t size;
    bool is_optional;
  };
  for (const Column& column : {Column{"steps", report.steps.size(), false},
                               {"versions", report.versions.size(), false},
                               {"rewards", report.rewards.size(), false},
                               {"terminated", report.terminated.size(), true},
                               {"truncated", report.truncated.size(), true}}) {
    if (column.size == rows || (column.is_optional && column.size == 0))
      continue;
    return Invalid("'%s' has %d entries for %d sessions; give one each",
                   column.name, column.size, rows);
  }
  if (const auto row = FindNonFinite(report.rewards)) {
    return Invalid("the reward of row %d is %g; send finite numbers", *row,
                   report.rewards[*row]);
  }
  int64_t previous = -1;
  for (const auto& [row, episode] : report.episodes) {
    // A sum of floats that is any larger would overflow a variance.
    constexpr double kLargestReturn = 1e60;
    if (row <= previous || row >= rows || !Ends(report, row) ||
        episode.steps == 0 ||
        !(std::abs(episode.total_reward) < kLargestReturn)) {
      return Invalid(
          "the episode of row %d must have steps and a finite total, end with "
          "this step, and follow those of lower rows",
          row);
    }
    previous = row;
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> FindExecutedPort(const Version& version,
                                        const InputTensor& executed,
                                        size_t rows) {
  const std::vector<Port>& ports = version.graph().outputs();
  size_t port = 0;
  if (!executed.name.empty()) {
    RETURN_IF_ERROR(CheckOutputNames(version, {executed.name}));
    port = std::ranges::find(ports, executed.name, &Port::name) - ports.begin();
  }
  const int64_t size = version.plan().outputs[port].size;
  if (executed.values.size() != rows * size) {
    return Invalid("'executed' has %d values for %d actions of %d values",
                   executed.values.size(), rows, size);
  }
  if (executed.values.FindNonFinite())
    return Invalid("'executed' is not finite; send finite numbers");
  return port;
}

// A report's fingerprint takes these bits from its step's mark, and the others
// from what it says.
constexpr uint32_t kBitsOfMark = 0xffff0000;

uint32_t FingerprintOf(const Outcome& outcome) {
  const std::array<float, 3> facts = {outcome.reward,
                                      outcome.terminated ? 1.0F : 0.0F,
                                      outcome.truncated ? 1.0F : 0.0F};
  const uint32_t said = Fingerprint::Of(facts.data(), sizeof(facts)).mark();
  return (outcome.mark & kBitsOfMark) | (said & ~kBitsOfMark) | 1;
}

// A replica can still hold the session of an earlier program with this id,
// whose numbers say nothing of this robot's steps.
bool IsOfAnotherRobot(const CountedReport& counted, const Outcome& outcome) {
  const uint32_t theirs = counted.fingerprint & kBitsOfMark;
  const uint32_t ours = outcome.fingerprint & kBitsOfMark;
  return counted.step >= outcome.step && theirs != 0 && ours != 0 &&
         theirs != ours;
}

// Any of a report's versions, since the rows of one reply have the same ports.
// Only its sessions still have a removed version, or that of a job that ended.
const Version* ReportedVersion(const ModelSnapshot& snapshot,
                               const Report& report,
                               Outcomes::StandingOf standing_of) {
  for (size_t row = 0; row < report.versions.size(); ++row) {
    const uint64_t number = report.versions[row];
    if (const Version* kept = snapshot.Kept(number)) return kept;
    const Version* last = standing_of(row).version;
    if (last != nullptr && last->number() == number) return last;
  }
  return nullptr;
}

// Row `index` of `rows`, or nothing if there are no values.
absl::Span<const float> RowOf(absl::Span<const float> values, size_t rows,
                              size_t index) {
  const size_t size = values.size() / rows;
  return values.subspan(index * size, size);
}

}  // namespace

absl::Status Outcomes::Read(const ModelSnapshot& snapshot,
                            const ReportedRows& rows, StandingOf standing_of) {
  fresh_.clear();
  covered_.assign(rows.sessions.size(), false);
  details_.resize(std::max(details_.size(), rows.reports.size()));
  absl::Status status;
  for (size_t i = 0; i < rows.reports.size(); ++i) {
    status.Update(
        ReadReport(snapshot, rows, rows.reports[i], details_[i], standing_of));
  }
  return Within("a report was not counted", status);
}

absl::Status Outcomes::ReadReport(const ModelSnapshot& snapshot,
                                  const ReportedRows& rows,
                                  const Report& report, Details& details,
                                  StandingOf standing_of) {
  const size_t size = rows.sessions.size();
  RETURN_IF_ERROR(CheckColumns(report, size));
  int64_t ended = 0;
  for (size_t row = 0; row < size; ++row) ended += Ends(report, row) ? 1 : 0;
  RETURN_IF_ERROR(
      ReadDetails(snapshot, rows, report, ended, details, standing_of));

  absl::Status status;
  auto episode = report.episodes.begin();
  size_t ended_before = 0;
  for (uint32_t row = 0; row < size; ++row) {
    Outcome outcome{.owner = rows.owner,
                    .session = rows.sessions[row],
                    .row = row,
                    .step = report.steps[row],
                    .mark = rows.marks.empty() ? 0 : rows.marks[row],
                    .version = report.versions[row],
                    .reward = report.rewards[row],
                    .terminated = FlagOf(report.terminated, row),
                    .truncated = FlagOf(report.truncated, row),
                    .executed = RowOf(details.executed, size, row),
                    .executed_port = details.executed_port};
    if (Ends(report, row)) {
      outcome.final_observation =
          RowOf(details.final_observations, ended, ended_before++);
    }
    if (episode != report.episodes.end() && episode->first == row)
      outcome.episode = (episode++)->second;
    if (outcome.version == 0) continue;
    outcome.fingerprint = FingerprintOf(outcome);
    const bool learning = IsLearningVersion(outcome.version);
    outcome.explored = rows.explore || learning;
    // A replica may be a little behind, but robots do not choose metrics'
    // labels.
    constexpr uint64_t kVersionsBehind = 16;
    const absl::Status added =
        !learning && outcome.version >
                         snapshot.versions.rbegin()->first + kVersionsBehind
            ? NoSuchVersion(snapshot.name, outcome.version,
                            snapshot.active->number())
            : Add(outcome, standing_of(row));
    if (added.ok() || !status.ok()) continue;
    status = Within(
        absl::StrFormat("row %d (session %s)", row, Quote(outcome.session)),
        added);
  }
  return status;
}

absl::Status Outcomes::ReadDetails(const ModelSnapshot& snapshot,
                                   const ReportedRows& rows,
                                   const Report& report, int64_t ended,
                                   Details& details, StandingOf standing_of) {
  details.final_observations.clear();
  details.executed.clear();
  if (report.final_observations.empty() && !report.executed)
    return absl::OkStatus();
  const Version* const reported =
      ReportedVersion(snapshot, report, standing_of);
  // Nothing tells any more what these tensors hold.
  if (reported == nullptr) return absl::OkStatus();
  const Version& version = *reported;
  RETURN_IF_ERROR(order_.Prepare(version, rows.joints));

  if (report.executed) {
    const InputValues values = report.executed->values;
    ASSIGN_OR_RETURN(
        details.executed_port,
        FindExecutedPort(version, *report.executed, rows.sessions.size()));
    details.executed.resize(values.size());
    order_.OutputToModel(details.executed_port, values,
                         details.executed.data());
  }
  if (report.final_observations.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(
      Within("'final_observations'",
             bound_.Bind(snapshot, version, report.final_observations)));
  if (ElementCount(bound_.leading) != ended) {
    return Invalid("there are %d final observations for %d rows that end",
                   ElementCount(bound_.leading), ended);
  }
  const Plan& plan = version.plan();
  details.final_observations.resize(ended * plan.input_size());
  float* next = details.final_observations.data();
  for (int64_t row = 0; row < ended; ++row) {
    for (size_t port = 0; port < plan.inputs.size(); ++port) {
      const size_t size = plan.inputs[port].size;
      order_.InputToModel(port, bound_.ports[port].row(row, size), next);
      next += size;
    }
  }
  if (!FindNonFinite(details.final_observations)) return absl::OkStatus();
  return Invalid("a final observation is not finite; send finite numbers");
}

absl::Status Outcomes::Add(const Outcome& outcome, const Standing& standing) {
  if (!standing.is_accepted) return absl::OkStatus();
  const bool is_stale = IsOfAnotherRobot(standing.counted, outcome);
  const CountedReport counted = is_stale ? CountedReport() : standing.counted;
  const bool was_counted =
      counted.fingerprint != 0 && counted.step == outcome.step;
  if (was_counted &&
      ((counted.fingerprint ^ outcome.fingerprint) & ~kBitsOfMark) == 0)
    return absl::OkStatus();
  if (was_counted || covered_[outcome.row]) {
    return Invalid("step %d has been reported already; report each step once",
                   outcome.step);
  }
  if (outcome.step < standing.first || outcome.step >= standing.end ||
      (counted.fingerprint != 0 && outcome.step < counted.step)) {
    return Invalid(
        "step %d is not the last that the robot was given; report a step "
        "after its reply and before the next",
        outcome.step);
  }
  covered_[outcome.row] = true;
  fresh_.push_back(outcome);
  fresh_.back().explored |= standing.explored;
  fresh_.back().may_be_copy = is_stale || outcome.step >= standing.steps_here;
  return absl::OkStatus();
}

}  // namespace reflexd
