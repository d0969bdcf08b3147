#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "server/replay/session_replay.h"

namespace reflexd {

// Counts the steps that a replay could not run as they were or would have been
// served, and says why.
class ReplayNotices {
 public:
  void Add(const UploadedStep& step, const ReplayedStep& result,
           bool is_own_version, bool differs);
  void AddWithoutVersion(const UploadedStep& step);

  void Write(const api::ReplayRecordingRequest& request,
             api::ReplayRecordingResponse& response) const;

 private:
  int64_t of_learning_job_ = 0;
  int64_t without_version_ = 0;
  std::set<uint64_t> missing_versions_;
  int64_t without_any_state_ = 0;
  int64_t without_own_state_ = 0;
  int64_t without_statistics_ = 0;
  int64_t without_last_action_ = 0;
  int64_t bounded_by_unknown_ = 0;
  int64_t guarded_otherwise_ = 0;
  int64_t explored_elsewhere_ = 0;
  int64_t unexplained_ = 0;
  int64_t refused_ = 0;
  UploadedStep first_refused_;
  absl::Status first_refusal_;
};

}  // namespace reflexd
