#pragma once

#include <cstdint>
#include <vector>

#include "core/plan/input_rows.h"
#include "server/observe/metrics.h"
#include "server/sessions/step_job.h"

namespace reflexd {

// Runs admitted jobs' rows on their devices, as one batch for each version. It
// writes only slots that no session has kept yet, so it needs no lock. Used by
// one thread at a time; it keeps its buffers from batch to batch.
class BatchRunner {
 public:
  // Runs the next few milliseconds' worth of rows, so that a large job can let
  // others have the thread. Returns true after the last, and then starts over.
  bool RunSlice(absl::Span<StepJob* const> jobs, Histogram& batch_rows);

 private:
  // Rows of one job that follow each other.
  struct RowRange {
    StepJob* job;
    int64_t first;
    int64_t count;
  };

  // The rows of one version that explore, or those that do not.
  struct Group {
    Version* version = nullptr;
    bool explores = false;
    RevisionPtr revision;
    int64_t room = 0;  // For further rows in this slice.
    std::vector<RowRange> ranges;
    std::vector<Slot> from;
    std::vector<Slot> to;
    std::vector<uint64_t> keys;  // Empty unless its version is keyed.
    std::vector<uint8_t> finite;
    // The states that came in tokens, and the slots that they go to.
    std::vector<const float*> given_states;
    std::vector<Slot> given_slots;
    bool wants_states = false;  // Whether any row gets a token.
    std::vector<float*> state_copies;
    InputRows gathered;                 // Unless the rows lie together already.
    std::vector<InputValues> borrowed;  // If they do.
    std::vector<float> values;          // Each output port's rows.
    std::vector<float*> outputs;
    LanePool::Lease lane;
    absl::Status status;
  };

  // Adds the job's rows from `next_row_` on. Returns whether all had room.
  bool Enlist(StepJob& job);
  Group& GroupFor(Version* version, bool explores);
  // Returns each input port's rows.
  static const InputValues* GatherInputs(Group& group);
  static absl::Status Start(Group& group);
  static void Finish(Group& group);

  std::vector<Group> groups_;  // The first `used_` are this slice's.
  size_t used_ = 0;
  bool full_ = false;  // Whether one of them has no room left.
  size_t next_job_ = 0;
  int64_t next_row_ = 0;
};

}  // namespace reflexd
