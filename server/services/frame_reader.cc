#include "server/services/frame_reader.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// The axes over which the message's files lie. Without any, they are rows of
// `row_axes` each.
absl::StatusOr<Shape> AxesOfFiles(const api::Frames& message, Shape row_axes) {
  const int64_t files = message.files_size();
  if (message.shape().empty()) {
    const int64_t in_row = ElementCount(row_axes);
    if (files == 0 || files % in_row != 0)
      return Invalid("it takes %d frames a row but got %d", in_row, files);
    row_axes.insert(row_axes.begin(), files / in_row);
    return row_axes;
  }
  const Shape axes(message.shape().begin(), message.shape().end());
  const absl::StatusOr<int64_t> count = CheckedElementCount(axes, files);
  if (count.ok() && *count == files) return axes;
  return Invalid("shape %s does not fit its %d frames", ShapeText(axes), files);
}

std::string InputText(absl::string_view name) {
  return name.empty() ? "the input" : "input " + Quote(name);
}

}  // namespace

absl::Status FrameReader::Match(const api::Frames& message,
                                const Version& version, const Port& port,
                                Input& input) {
  const Shape& row_shape = version.graph().shape(port.value);
  // Three ticks of a grey camera are no colours.
  const size_t history = version.interface().observation_history > 0 ? 1 : 0;
  auto outer = absl::MakeConstSpan(row_shape).subspan(history);
  EncodedFrames& frames = input.frames;
  ASSIGN_OR_RETURN(frames.format, TakeFrameAxes(outer));
  frames.format.bgr = message.bgr();
  frames.range_is_stated = message.has_range();
  if (message.has_range()) {
    const float black = frames.format.black = message.range().black();
    const float white = frames.format.white = message.range().white();
    if (!std::isfinite(255 * (white - black)) || white == black) {
      return Invalid("%g to %g is no range of pixels; give one such as 0 to 1",
                     black, white);
    }
  }
  RETURN_IF_ERROR(CheckPixelRange(frames, port));
  frames.version = version.number();
  frames.files.assign(message.files().begin(), message.files().end());
  input.name = message.name();
  const auto frame_axes = row_shape.begin() + history + outer.size();
  ASSIGN_OR_RETURN(input.shape,
                   AxesOfFiles(message, Shape(row_shape.begin(), frame_axes)));
  input.shape.insert(input.shape.end(), frame_axes, row_shape.end());
  return absl::OkStatus();
}

absl::Status FrameReader::Prepare(const Repeated<api::Frames>& messages,
                                  const Version& version, RpcCall& call) {
  const Graph& graph = version.graph();
  if (messages.size() > std::ssize(graph.inputs())) {
    return Invalid("got frames for %d inputs; send %s", messages.size(),
                   PortsText(graph, graph.inputs()));
  }
  inputs_.resize(messages.size());
  size_t samples = 0;
  size_t values_bytes = 0;
  size_t decoder_bytes = 0;
  for (int i = 0; i < messages.size(); ++i) {
    ASSIGN_OR_RETURN(const Port* port, InputNamed(graph, messages[i].name()));
    Input& input = inputs_[i];
    if (const absl::Status status = Match(messages[i], version, *port, input);
        !status.ok()) {
      return Within(absl::StrFormat("version %d: input %s %s", version.number(),
                                    Quote(port->name),
                                    ShapeText(graph.shape(port->value))),
                    status);
    }
    const FrameFormat& format = input.frames.format;
    const size_t count = input.frames.files.size() * format.size();
    samples += count;
    values_bytes += count * (format.keeps_samples() ? 1 : sizeof(float));
    decoder_bytes = std::max(decoder_bytes, FrameDecoder::BytesFor(format));
  }
  return call.ReservePixels(samples, values_bytes + decoder_bytes);
}

absl::Status FrameReader::DecodeFile(size_t index, Input& input) {
  const FrameFormat& format = input.frames.format;
  const absl::string_view file = input.frames.files[index];
  const size_t start = index * format.size();
  return format.keeps_samples()
             ? decoder_.Decode(file, format, &input.samples[start])
             : decoder_.Decode(file, format, &input.levels[start]);
}

absl::Status FrameReader::Decode(TimePoint deadline, const RpcCall& call,
                                 std::vector<InputTensor>& inputs) {
  for (Input& input : inputs_) {
    const EncodedFrames& frames = input.frames;
    const size_t size = frames.files.size() * frames.format.size();
    const bool as_bytes = frames.format.keeps_samples();
    as_bytes ? input.samples.resize(size) : input.levels.resize(size);
    for (size_t i = 0; i < frames.files.size(); ++i) {
      if (call.cancelled()) return absl::CancelledError();
      if (Clock().Now() > deadline) {
        return absl::DeadlineExceededError(
            "the request's time ran out before its frames were decoded");
      }
      const absl::Status status = DecodeFile(i, input);
      if (status.ok()) continue;
      return Within(absl::StrFormat("frame %d of %s", i, InputText(input.name)),
                    status);
    }
    inputs.push_back(
        {.name = input.name,
         .shape = input.shape,
         .values = as_bytes ? InputValues::OfBytes(input.samples.data(), size)
                            : InputValues(input.levels),
         .frames = &frames});
  }
  return absl::OkStatus();
}

}  // namespace reflexd
