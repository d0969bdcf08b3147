#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "server/experience/recording.h"
#include "server/experience/step_blocks.h"

namespace reflexd {

// The most memory that reading one recording may take.
inline constexpr int64_t kMaxRecordingBytes = int64_t{1} << 30;

struct LoggedSessions {
  // By owner and id.
  std::map<std::pair<std::string, std::string>, std::vector<LoggedRun>> runs;
  int64_t damaged_blocks = 0;
};

// Reads the runs that have the selected steps. It also reads up to ten minutes
// further, until each session's next message, which has the outcome of its last
// selected step and tells whether the robot used it.
absl::StatusOr<LoggedSessions> ReadRuns(const ExperienceLog& log,
                                        const std::string& model,
                                        const std::string& stream,
                                        const StepSelection& selection,
                                        MemoryBudget::Share& share);

}  // namespace reflexd
