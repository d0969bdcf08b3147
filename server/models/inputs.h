#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/builder.h"
#include "core/plan/input_values.h"
#include "server/frames/frame_format.h"
#include "server/models/model.h"

namespace reflexd {

// The most that one reply's outputs and state tokens may hold.
inline constexpr int64_t kMaxReplyBytes = int64_t{256} << 20;

// A request's tensor, borrowed from its message.
struct InputTensor {
  absl::string_view name;
  absl::Span<const int64_t> shape;  // May be empty.
  InputValues values;
  // Whether they arrived as integers, so that no client has rounded them.
  bool integers = false;
  const EncodedFrames* frames = nullptr;  // If they were decoded from those.
};

// A request's tensors, matched to a version's ports. Reusing one allocates
// nothing.
struct BoundInputs {
  std::vector<InputValues> ports;   // In the graph's order.
  Shape leading;                    // [B], or [T, B].
  std::bitset<kMaxPorts> integers;  // InputTensor::integers of each port.

  // Checks names, shapes and sizes, but not the values.
  absl::Status Bind(const ModelSnapshot& snapshot, const Version& version,
                    absl::Span<const InputTensor> inputs);

  // Checks some bound rows at the ports that take only whole numbers, or only a
  // unit quaternion.
  absl::Status CheckValues(const Version& version, int64_t first_row,
                           int64_t rows) const;
};

// A lone input needs no name.
absl::StatusOr<const Port*> InputNamed(const Graph& graph,
                                       absl::string_view name);

// Only a uint8 port says what range of pixels it takes.
absl::Status CheckPixelRange(const EncodedFrames& frames, const Port& port);

// Whether BoundInputs::CheckValues can refuse anything.
bool RestrictsValues(const Version& version);

// "'image' [2, 3], 'command' [1]".
std::string PortsText(const Graph& graph, const std::vector<Port>& ports);

absl::Status CheckOutputNames(const Version& version,
                              absl::Span<const absl::string_view> names);

// The error for a NaN or an infinity at `index` of `input`, which is meant for
// `version` and has the order of `joints`, if there are any.
absl::Status NonFiniteInput(const Version& version, const InputTensor& input,
                            int64_t index,
                            absl::Span<const absl::string_view> joints = {});

// Refuses a reply of `rows` rows of `floats` each that would be too large.
absl::Status CheckReplySize(int64_t rows, int64_t floats);

}  // namespace reflexd
