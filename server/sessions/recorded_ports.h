#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/tensor.h"
#include "server/frames/frame_format.h"

namespace reflexd {

// What a recorded step's values mean. It outlives the version that it is from.
struct RecordedPorts {
  struct Port {
    std::string name;
    Shape shape;
    // Set for an input that the log keeps as compressed frames.
    std::optional<FrameFormat> frames;
    bool as_bytes =
        false;  // Set for one that it keeps as a byte for each value.
  };

  static int64_t SizeOf(const std::vector<Port>& ports) {
    int64_t size = 0;
    for (const Port& port : ports) size += ElementCount(port.shape);
    return size;
  }

  // Whether the steps of both fit in the same arrays.
  bool Matches(const RecordedPorts& other) const {
    return id == other.id && (state_size > 0) == (other.state_size > 0);
  }

  uint64_t id = 0;  // See Version::ports_id.
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  int64_t state_size = 0;
};

}  // namespace reflexd
