#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/arrays/npz_writer.h"
#include "client/mcap/step_schema.h"

namespace reflexd::mcap {

// A recording, as the server sent it, as an MCAP file: a topic for each session
// and a message for each step. The messages are Protobuf, since that is the
// encoding that both Foxglove and Rerun decode.
absl::StatusOr<std::string> WriteRecording(
    const Ports& ports, const std::map<std::string, arrays::RawArray>& arrays,
    const std::vector<std::string>& sessions);

}  // namespace reflexd::mcap
