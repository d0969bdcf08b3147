#pragma once

#include <vector>

#include "reflex/v1/inference.pb.h"
#include "server/frames/frame_decoder.h"
#include "server/services/convert.h"
#include "server/transport/call.h"

namespace reflexd {

// Presents a request's compressed frames as inputs. It keeps its buffers from
// request to request.
class FrameReader {
 public:
  // Matches the frames to the version's ports, and reserves the call's memory
  // for their pixels. It reads no file, so it suits an event loop.
  absl::Status Prepare(const Repeated<api::Frames>& messages,
                       const Version& version, RpcCall& call);

  // Decodes what has been prepared, and adds it to `inputs`, which then borrow
  // from the messages and from this object. It must not run on an event loop.
  absl::Status Decode(TimePoint deadline, const RpcCall& call,
                      std::vector<InputTensor>& inputs);

 private:
  struct Input {
    absl::string_view name;
    Shape shape;
    EncodedFrames frames;
    // Only one is in use: the first, unless the frames have another range.
    std::vector<uint8_t> samples;
    std::vector<float> levels;
  };

  static absl::Status Match(const api::Frames& message, const Version& version,
                            const Port& port, Input& input);

  // Decodes one of an input's files into its place.
  absl::Status DecodeFile(size_t index, Input& input);

  std::vector<Input> inputs_;
  FrameDecoder decoder_;
};

}  // namespace reflexd
