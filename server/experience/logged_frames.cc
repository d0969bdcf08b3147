#include "server/experience/logged_frames.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/plan/input_values.h"

namespace reflexd {

using ::reflex::stored::StepBlock;

namespace {

size_t FilesOf(const RecordedPorts::Port& port) {
  if (port.frames) return ElementCount(port.shape) / port.frames->size();
  return port.as_bytes ? 1 : 0;
}

// What a still camera sees again becomes zeros. Both have the same size.
void XorWith(absl::string_view before, std::string& bytes) {
  char* const to = bytes.data();
  size_t at = 0;
  for (; at + sizeof(uint64_t) <= before.size(); at += sizeof(uint64_t)) {
    std::array<uint64_t, 2> words;
    std::memcpy(&words[0], to + at, sizeof(uint64_t));
    std::memcpy(&words[1], before.data() + at, sizeof(uint64_t));
    words[0] ^= words[1];
    std::memcpy(to + at, &words[0], sizeof(uint64_t));
  }
  for (; at < before.size(); ++at)
    to[at] = static_cast<char>(to[at] ^ before[at]);
}

}  // namespace

StepSizes StepSizes::Of(const RecordedPorts& ports) {
  StepSizes sizes;
  sizes.values = sizes.stored_values = RecordedPorts::SizeOf(ports.inputs) +
                                       RecordedPorts::SizeOf(ports.outputs);
  for (const RecordedPorts::Port& port : ports.inputs) {
    if (FilesOf(port) == 0) continue;
    sizes.stored_values -= ElementCount(port.shape);
    sizes.files += FilesOf(port);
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

void AddFilesOfStep(const RecordedPorts& ports,
                    absl::Span<const absl::string_view> files,
                    absl::Span<const absl::string_view> before,
                    StepBlock& block) {
  size_t file = 0;
  for (const RecordedPorts::Port& port : ports.inputs) {
    for (const size_t end = file + FilesOf(port); file < end; ++file) {
      std::string& stored =
          block.add_files()->assign(files[file].data(), files[file].size());
      if (port.as_bytes && !before.empty()) XorWith(before[file], stored);
      GiveWay();
    }
  }
}

absl::Status DecodeFramesOfStep(const RecordedPorts& ports, const float* stored,
                                StepBlock& block, int first_file,
                                bool starts_run, FrameDecoder& decoder,
                                float* values) {
  const auto files_of_step = static_cast<int>(StepSizes::Of(ports).files);
  int file = first_file;
  for (const RecordedPorts::Port& port : ports.inputs) {
    const int64_t size = ElementCount(port.shape);
    if (port.frames) {
      for (int64_t at = 0; at < size; at += port.frames->size()) {
        RETURN_IF_ERROR(
            decoder.Decode(block.files(file++), *port.frames, values + at));
      }
    } else if (port.as_bytes) {
      std::string& bytes = *block.mutable_files(file);
      if (std::ssize(bytes) != size) return Invalid("its size is wrong");
      if (!starts_run) XorWith(block.files(file - files_of_step), bytes);
      InputValues::OfBytes(bytes.data(), bytes.size()).CopyTo(values);
      ++file;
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
