#include "server/frames/frame_decoder.h"

#include <algorithm>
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
uint8_t Luma(const uint8_t* rgb) {
  return static_cast<uint8_t>(
      (rgb[0] * 19595U + rgb[1] * 38470U + rgb[2] * 7471U + 0x8000U) >> 16);
}

// Puts each sample's `level` into the port's layout.
template <typename T, typename Level>
void Arrange(const uint8_t* rgb, const FrameFormat& format, Level level,
             T* values) {
  const int64_t to_next_channel =
      format.channels_first ? format.height * format.width : 1;
  const int64_t to_next_pixel = format.channels_first ? 1 : format.channels;
  const int first = format.bgr ? 2 : 0;
  const int64_t width = format.width;
  const bool grey = format.channels == 1;
  for (int64_t y = 0; y < format.height; ++y) {
    for (int64_t x = 0; x < width; ++x) {
      if (grey) {
        values[0] = level(Luma(rgb));
      } else {
        values[0] = level(rgb[first]);
        values[to_next_channel] = level(rgb[1]);
        values[2 * to_next_channel] = level(rgb[2 - first]);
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

absl::Status FrameDecoder::Read(absl::string_view file,
                                const FrameFormat& format) {
  if (absl::StartsWith(file, "\xff\xd8")) return ReadJpeg(file, format, rgb_);
  if (absl::StartsWith(file, "\x89PNG")) return ReadPng(file, format, rgb_);
  return Invalid(
      "its %d bytes are neither a JPEG nor a PNG; send such a file's "
      "contents, or the pixels as an array",
      file.size());
}

absl::Status FrameDecoder::Decode(absl::string_view file,
                                  const FrameFormat& format, float* values) {
  RETURN_IF_ERROR(Read(file, format));
  const Levels levels = LevelsOf(format);
  Arrange(
      rgb_.data(), format, [&](uint8_t sample) { return levels[sample]; },
      values);
  return absl::OkStatus();
}

absl::Status FrameDecoder::Decode(absl::string_view file,
                                  const FrameFormat& format, uint8_t* samples) {
  RETURN_IF_ERROR(Read(file, format));
  if (format.channels == 3 && !format.channels_first && !format.bgr) {
    std::ranges::copy(rgb_, samples);
  } else {
    Arrange(
        rgb_.data(), format, [](uint8_t sample) { return sample; }, samples);
  }
  return absl::OkStatus();
}

}  // namespace reflexd
