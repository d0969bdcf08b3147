#pragma once

// The inputs that a block of steps keeps as files: JPEG, PNG, or a byte for
// each value.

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

// Adds a step's files to the block. `before` are those of the step before it in
// its run, or none.
void AddFilesOfStep(const RecordedPorts& ports,
                    absl::Span<const absl::string_view> files,
                    absl::Span<const absl::string_view> before,
                    reflex::stored::StepBlock& block);

// Writes all of a step's values, from the `stored` ones and from the block's
// files, beginning with `first_file`. Call it once for each step of a run, in
// order, since it restores the step's bytes in place from those before.
absl::Status DecodeFramesOfStep(const RecordedPorts& ports, const float* stored,
                                reflex::stored::StepBlock& block,
                                int first_file, bool starts_run,
                                FrameDecoder& decoder, float* values);

}  // namespace reflexd
