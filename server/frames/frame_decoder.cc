#include "server/frames/frame_decoder.h"

#include <array>

#include "absl/strings/match.h"
#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/frames/readers.h"

namespace reflexd {
namespace {

using Levels = std::array<float, 256>;

// In this order of operations, 0 to 1 has the bits of float32's x / 255.
Levels LevelsOf(const FrameFormat& format) {
  Levels levels;
  for (size_t i = 0; i < levels.size(); ++i) {
    levels[i] = format.black +
                static_cast<float>(i) * (format.white - format.black) / 255;
  }
  return levels;
}

// ITU-R 601, rounded as Pillow does. It leaves a grey pixel as it is.
uint32_t Luma(const uint8_t* rgb) {
  return (rgb[0] * 19595U + rgb[1] * 38470U + rgb[2] * 7471U + 0x8000U) >> 16;
}

void Widen(const uint8_t* rgb, const FrameFormat& format, float* values) {
  const Levels table = LevelsOf(format);
  const float* const levels = table.data();
  const int64_t to_next_channel =
      format.channels_first ? format.height * format.width : 1;
  const int64_t to_next_pixel = format.channels_first ? 1 : format.channels;
  const int first = format.bgr ? 2 : 0;
  for (int64_t y = 0; y < format.height; ++y) {
    for (int64_t x = 0; x < format.width; ++x) {
      if (format.channels == 1) {
        values[0] = levels[Luma(rgb)];
      } else {
        values[0] = levels[rgb[first]];
        values[to_next_channel] = levels[rgb[1]];
        values[2 * to_next_channel] = levels[rgb[2 - first]];
      }
      rgb += 3;
      values += to_next_pixel;
    }
    GiveWay();
  }
}

}  // namespace

absl::Status CheckFrameSize(int64_t width, int64_t height,
                            const FrameFormat& format) {
  if (width == format.width && height == format.height) return absl::OkStatus();
  return Invalid(
      "it is %d pixels wide and %d high, but the port takes %d by %d; resize "
      "it as the policy's training did",
      width, height, format.width, format.height);
}

absl::Status DamagedFrame(const char* kind, const char* cause) {
  return Invalid("the %s is truncated or damaged (%s); send a whole frame",
                 kind, cause);
}

absl::StatusOr<FrameFormat> TakeFrameAxes(absl::Span<const int64_t>& shape) {
  if (shape.size() < 2) {
    return Invalid(
        "it takes no frames, as its shape does not end in [H, W, C], [C, H, W] "
        "or [H, W]; send numbers");
  }
  const auto may_be_channels = [&](size_t from_end) {
    return shape.size() >= 3 && (shape[shape.size() - from_end] == 1 ||
                                 shape[shape.size() - from_end] == 3);
  };
  const bool first = may_be_channels(3);
  const bool last = may_be_channels(1);
  if (first && last) {
    return Invalid(
        "its shape does not show whether the channels come first or last; send "
        "the pixels as an array");
  }
  const absl::Span<const int64_t> axes = shape.last(first || last ? 3 : 2);
  shape.remove_suffix(axes.size());
  if (first) return FrameFormat{axes[1], axes[2], axes[0], true};
  return FrameFormat{axes[0], axes[1], last ? axes[2] : 1};
}

absl::Status FrameDecoder::Decode(absl::string_view file,
                                  const FrameFormat& format, float* values) {
  if (absl::StartsWith(file, "\xff\xd8")) {
    RETURN_IF_ERROR(ReadJpeg(file, format, rgb_));
  } else if (absl::StartsWith(file, "\x89PNG")) {
    RETURN_IF_ERROR(ReadPng(file, format, rgb_));
  } else {
    return Invalid(
        "its %d bytes are neither a JPEG nor a PNG; send such a file's "
        "contents, or the pixels as an array",
        file.size());
  }
  Widen(rgb_.data(), format, values);
  return absl::OkStatus();
}

}  // namespace reflexd
