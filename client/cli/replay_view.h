#pragma once

// How reflexctl shows a replay.

#include <vector>

#include "client/cli/output.h"
#include "reflex/v1/replay.pb.h"

namespace reflexd::cli {

// When each row of the recording was.
struct ReplayAxis {
  bool is_time = false;  // Unix seconds, or else step numbers.
  std::vector<double> values;
};

void PrintReplay(const reflex::v1::ReplayRecordingRequest& request,
                 const reflex::v1::ReplayRecordingResponse& response,
                 const ReplayAxis& axis);

// The response, with the plot's points in place of its arrays.
Json ReplayJson(reflex::v1::ReplayRecordingResponse response,
                const ReplayAxis& axis);

}  // namespace reflexd::cli
