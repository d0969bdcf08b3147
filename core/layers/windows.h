#pragma once

// What convolutions and pools share.

#include "core/layers/common.h"

namespace reflexd {

// The windows over an image [H, W, C], or over a line [L, C] as an image of
// one row.
struct Windows {
  ops::Window height;
  ops::Window width;

  // `input` with the windows' sizes and `channels`.
  Shape Output(const Shape& input, int64_t channels) const;
};

absl::Status CheckImage(Shapes inputs);

// The value of a size option for the height, which is 1 on a line, and for the
// width.
absl::StatusOr<Shape> PerAxis(const char* name, const Shape& values,
                              const Shape& input);

class WindowOptions {
 public:
  WindowOptions(OptionReader& options, bool stride_is_kernel);

  absl::StatusOr<Windows> Over(const Shape& input,
                               bool ceil_mode = false) const;

 private:
  absl::Status Pad(const Shape& input, Windows& windows) const;

  Shape kernel_;
  Shape stride_;
  Shape dilation_;
  Shape padding_ = {0};
  bool same_ = false;
};

}  // namespace reflexd
