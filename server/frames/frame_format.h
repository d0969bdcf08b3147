#pragma once

#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"

namespace reflexd {

// How a picture becomes values of an input port.
struct FrameFormat {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;  // 1 or 3.
  bool channels_first = false;
  bool bgr = false;
  // What the samples 0 and 255 become.
  float black = 0;
  float white = 255;

  int64_t size() const { return height * width * channels; }
  // Whether the values are the samples themselves, which bytes can hold.
  bool keeps_samples() const { return black == 0 && white == 255; }
  bool operator==(const FrameFormat&) const = default;
};

// The JPEG or PNG files that an input's values come from, in their order. They
// are borrowed from a request's message.
struct EncodedFrames {
  FrameFormat format;
  bool range_is_stated = false;
  uint64_t version = 0;  // Whose port gave the format.
  std::vector<absl::string_view> files;
};

}  // namespace reflexd
