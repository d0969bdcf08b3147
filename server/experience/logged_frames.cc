#include "server/experience/logged_frames.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"

namespace reflexd {

using ::reflex::stored::StepBlock;

StepSizes StepSizes::Of(const RecordedPorts& ports) {
  StepSizes sizes;
  sizes.values = sizes.stored_values = RecordedPorts::SizeOf(ports.inputs) +
                                       RecordedPorts::SizeOf(ports.outputs);
  for (const RecordedPorts::Port& port : ports.inputs) {
    if (!port.frames) continue;
    sizes.stored_values -= ElementCount(port.shape);
    sizes.files += ElementCount(port.shape) / port.frames->size();
  }
  return sizes;
}

void WriteFrameFormat(const FrameFormat& format,
                      StepBlock::FrameFormat& stored) {
  stored.set_height(format.height);
  stored.set_width(format.width);
  stored.set_channels(format.channels);
  stored.set_channels_first(format.channels_first);
  stored.set_bgr(format.bgr);
  stored.set_black(format.black);
  stored.set_white(format.white);
}

std::optional<FrameFormat> ReadFrameFormat(const StepBlock::FrameFormat& stored,
                                           int64_t port_size) {
  const FrameFormat format{.height = stored.height(),
                           .width = stored.width(),
                           .channels = stored.channels(),
                           .channels_first = stored.channels_first(),
                           .bgr = stored.bgr(),
                           .black = stored.black(),
                           .white = stored.white()};
  const absl::StatusOr<int64_t> size = CheckedElementCount(
      {format.height, format.width, format.channels}, port_size);
  if (!size.ok() || port_size % *size != 0 ||
      (format.channels != 1 && format.channels != 3) ||
      !std::isfinite(format.white - format.black))
    return std::nullopt;
  return format;
}

absl::Status DecodeFramesOfStep(const RecordedPorts& ports, const float* stored,
                                const StepBlock& block, int first_file,
                                FrameDecoder& decoder, float* values) {
  int file = first_file;
  for (const RecordedPorts::Port& port : ports.inputs) {
    const int64_t size = ElementCount(port.shape);
    if (port.frames) {
      for (int64_t at = 0; at < size; at += port.frames->size()) {
        RETURN_IF_ERROR(
            decoder.Decode(block.files(file++), *port.frames, values + at));
      }
    } else {
      std::copy_n(stored, size, values);
      stored += size;
    }
    values += size;
  }
  std::copy_n(stored, RecordedPorts::SizeOf(ports.outputs), values);
  return absl::OkStatus();
}

}  // namespace reflexd
