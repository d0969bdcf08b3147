#pragma once

// The inputs that a block of steps keeps as JPEG or PNG files.

#include <vector>

#include "reflex/stored/experience.pb.h"
#include "server/frames/frame_decoder.h"
#include "server/sessions/recorded_ports.h"

namespace reflexd {

// What one recorded step consists of.
struct StepSizes {
  static StepSizes Of(const RecordedPorts& ports);

  size_t values = 0;         // With its frames decoded.
  size_t stored_values = 0;  // Without those.
  size_t files = 0;
};

void WriteFrameFormat(const FrameFormat& format,
                      reflex::stored::StepBlock::FrameFormat& stored);
// Nothing unless whole frames of that format make up `port_size` values.
std::optional<FrameFormat> ReadFrameFormat(
    const reflex::stored::StepBlock::FrameFormat& stored, int64_t port_size);

// Writes all of a step's values, from the `stored` ones and from the block's
// files, beginning with `first_file`.
absl::Status DecodeFramesOfStep(const RecordedPorts& ports, const float* stored,
                                const reflex::stored::StepBlock& block,
                                int first_file, FrameDecoder& decoder,
                                float* values);

}  // namespace reflexd
