#pragma once

#include <cstdint>
#include <vector>

#include "server/observe/metrics.h"
#include "server/sessions/step_job.h"

namespace reflexd {

// Runs admitted jobs as one batch for each version, and fills in their replies.
// It writes only slots that no session has kept yet, so it needs no lock. Used
// by one thread at a time; it keeps its buffers from batch to batch.
class BatchRunner {
 public:
  void Run(absl::Span<StepJob* const> jobs, Histogram& batch_rows);

 private:
  // Rows of one job that follow each other.
  struct Stretch {
    StepJob* job;
    int64_t first;
    int64_t count;
  };

  // The rows of one version.
  struct Group {
    Version* version = nullptr;
    RevisionPtr revision;
    std::vector<Stretch> stretches;
    std::vector<Slot> from;
    std::vector<Slot> to;
    std::vector<uint8_t> finite;
    std::vector<float> values;  // Each input port's rows, then each output's.
    std::vector<float*> ports;  // Where those start.
    LanePool::Lease lane;
    absl::Status status;
  };

  void Enlist(StepJob& job);
  Group& GroupFor(Version* version);
  static absl::Status Start(Group& group);
  static void Finish(Group& group);
  void CompleteReply(StepJob& job);

  std::vector<Group> groups_;  // The first `used_` are this batch's.
  size_t used_ = 0;
  std::vector<float> state_;
};

}  // namespace reflexd
