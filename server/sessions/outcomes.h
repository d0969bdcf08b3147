#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "server/models/joint_order.h"
#include "server/sessions/report.h"
#include "server/sessions/session_table.h"

namespace reflexd {

// Turns a message's reports into the outcomes that are to be counted. A bad
// report harms nothing else. Reusing one allocates nothing.
class Outcomes {
 public:
  // What the server knows of a row's session.
  struct Standing {
    bool is_accepted = true;  // Otherwise the robot will report again.
    CountedReport counted;
    // The steps that a report can be about are from `first` to before `end`.
    uint64_t first = 0;
    uint64_t end = UINT64_MAX;
    uint64_t steps_here = 0;  // One more than its last step, if it is open.
    bool explored = false;    // As in LastStep.
    // Of its last step, or null. The model need not have it any more.
    const Version* version = nullptr;
    VersionPtr held;  // That version, if the session has closed.
  };
  using StandingOf = absl::FunctionRef<Standing(size_t row)>;

  // Returns why the first report or row that it refuses is bad. A copy of a
  // report that has been counted is left out, and is no error.
  absl::Status Read(const ModelSnapshot& snapshot, const ReportedRows& rows,
                    StandingOf standing_of);
  void Clear() { fresh_.clear(); }

  // They borrow from `rows` and from this object.
  absl::Span<const Outcome> fresh() const { return fresh_; }

 private:
  // One report's tensors, in its version's order of joints.
  struct Details {
    std::vector<float> final_observations;  // A whole row at a time.
    std::vector<float> executed;
    size_t executed_port = 0;
  };

  absl::Status ReadReport(const ModelSnapshot& snapshot,
                          const ReportedRows& rows, const Report& report,
                          Details& details, StandingOf standing_of);
  absl::Status ReadDetails(const ModelSnapshot& snapshot,
                           const ReportedRows& rows, const Report& report,
                           int64_t ended, Details& details,
                           StandingOf standing_of);
  absl::Status Add(const Outcome& outcome, const Standing& standing);

  std::vector<Outcome> fresh_;
  std::vector<Details> details_;
  std::vector<bool> covered_;  // For each row.
  BoundInputs bound_;
  JointOrder order_;
};

}  // namespace reflexd
