#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/frames/frame_format.h"

namespace reflexd {

// The sizes and the layout of the frames that `shape` ends in: [H, W, C] or
// [C, H, W] with 1 or 3 channels, or else [H, W]. It removes those axes.
absl::StatusOr<FrameFormat> TakeFrameAxes(absl::Span<const int64_t>& shape);

// Turns JPEG and PNG files into values. Stored recordings rely on its results
// staying the same. It keeps a buffer from frame to frame. Not thread-safe.
class FrameDecoder {
 public:
  // Writes `format.size()` values. A file of another size is refused from its
  // header. A truncated or damaged one is refused too, and nothing is written.
  absl::Status Decode(absl::string_view file, const FrameFormat& format,
                      float* values);
  // The same for a format that `keeps_samples`.
  absl::Status Decode(absl::string_view file, const FrameFormat& format,
                      uint8_t* samples);

  // Of the buffer that it keeps after such a frame.
  static size_t BytesFor(const FrameFormat& format) {
    return 3 * format.height * format.width;
  }

 private:
  absl::Status Read(absl::string_view file, const FrameFormat& format);

  std::vector<uint8_t> rgb_;
};

}  // namespace reflexd
