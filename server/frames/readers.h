#pragma once

// Both readers fill `rgb` with rows of red, green and blue samples, once the
// file's header has shown the format's size.

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "server/frames/frame_format.h"

namespace reflexd {

absl::Status ReadJpeg(absl::string_view file, const FrameFormat& format,
                      std::vector<uint8_t>& rgb);
absl::Status ReadPng(absl::string_view file, const FrameFormat& format,
                     std::vector<uint8_t>& rgb);

absl::Status CheckFrameSize(int64_t width, int64_t height,
                            const FrameFormat& format);
absl::Status DamagedFrame(const char* kind, const char* cause);

}  // namespace reflexd
