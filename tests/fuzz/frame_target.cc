#include <algorithm>
#include <vector>

#include "server/frames/frame_decoder.h"
#include "tests/fuzz/targets.h"

namespace reflexd::fuzz {

bool Frame(absl::string_view bytes) {
  constexpr FrameFormat kFormat{.height = 21, .width = 34, .channels = 3};
  constexpr float kUnwritten = -1;
  // It keeps the pixels of earlier inputs, which must never show.
  static FrameDecoder used;
  std::vector<float> values(kFormat.size(), kUnwritten);
  if (!used.Decode(bytes, kFormat, values.data()).ok()) {
    Require(std::ranges::count(values, kUnwritten) == kFormat.size(),
            "a refused frame writes nothing");
    return false;
  }
  Require(std::ranges::min(values) >= 0 && std::ranges::max(values) <= 255,
          "every value is a pixel");
  std::vector<float> again(values.size());
  Require(FrameDecoder().Decode(bytes, kFormat, again.data()).ok() &&
              again == values,
          "a recording gives the pixels that ran");
  std::vector<uint8_t> samples(values.size());
  Require(used.Decode(bytes, kFormat, samples.data()).ok() &&
              std::ranges::equal(samples, values),
          "bytes and floats are the same pixels");
  return true;
}

}  // namespace reflexd::fuzz
