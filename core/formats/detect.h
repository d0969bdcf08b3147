#pragma once

#include "core/formats/checkpoint.h"

namespace reflexd {

// From the first bytes. For a file that is none of ours, says what it seems to
// be and what to bring instead. An archive is not opened: any tar is
// kRltoolsTar, and any other may be kOnnx.
absl::StatusOr<Format> DetectFormat(absl::string_view bytes);

// Refuses a file of PyTorch's, with the command that converts the one at
// `path`.
absl::Status CheckNeedsNoConverter(absl::string_view bytes,
                                   absl::string_view path);
// The same for a folder in which LeRobot has saved a policy.
absl::Status CheckIsNoLeRobotFolder(const std::string& path);

}  // namespace reflexd
