#include "core/layers/windows.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

int64_t Reach(const ops::Window& window) {
  return window.dilation * (window.kernel - 1) + 1;
}

absl::Status CountOutputs(ops::Window& w, bool ceil_mode) {
  const int64_t room =
      w.in + w.before + w.after - Reach(w) + (ceil_mode ? w.stride - 1 : 0);
  if (room < 0) {
    return Invalid(
        "its window of %d cells does not fit in %d; use a smaller 'kernel' or "
        "more 'padding'",
        Reach(w), w.in + w.before + w.after);
  }
  w.out = room / w.stride + 1;
  if (ceil_mode && (w.out - 1) * w.stride >= w.in + w.before) --w.out;
  return absl::OkStatus();
}

}  // namespace

Shape Windows::Output(const Shape& input, int64_t channels) const {
  if (input.size() == 2) return {width.out, channels};
  return {height.out, width.out, channels};
}

absl::Status CheckImage(Shapes inputs) {
  RETURN_IF_ERROR(CheckInputCount(inputs, 1, 1));
  if (inputs[0].size() == 2 || inputs[0].size() == 3) return absl::OkStatus();
  return Invalid(
      "it takes [height, width, channels] or [length, channels], not %s",
      ShapeText(inputs[0]));
}

absl::StatusOr<Shape> PerAxis(const char* name, const Shape& values,
                              const Shape& input) {
  if (values.size() != 1 && values.size() != input.size() - 1) {
    return Invalid("'%s' %s must be one number, or one for each of %d axes",
                   name, ShapeText(values), input.size() - 1);
  }
  for (const int64_t value : values) {
    RETURN_IF_ERROR(CheckSizeOption(name, value));
  }
  return Shape{input.size() == 2 ? 1 : values[0], values.back()};
}

WindowOptions::WindowOptions(OptionReader& options, bool stride_is_kernel)
    : kernel_(options.Integers("kernel")),
      stride_(
          options.Integers("stride", stride_is_kernel ? kernel_ : Shape{1})),
      dilation_(options.Integers("dilation", Shape{1})) {
  if (options.IsText("padding")) {
    same_ = options.Choice("padding", {"valid", "same"}) == 1;
  } else {
    padding_ = options.Integers("padding", padding_);
  }
}

absl::Status WindowOptions::Pad(const Shape& input, Windows& windows) const {
  const size_t axes = input.size() - 1;
  const size_t count = padding_.size();
  if ((count != 1 && count != axes && count != 2 * axes) ||
      std::ranges::min(padding_) < 0 ||
      std::ranges::max(padding_) > kMaxValueSize) {
    return Invalid(
        "'padding' %s must be one count of 0 or more, one for each axis or one "
        "for each side",
        ShapeText(padding_));
  }
  for (size_t axis = 0; axis < axes; ++axis) {
    ops::Window& w = axis + 1 == axes ? windows.width : windows.height;
    w.before = padding_[2 * axis * count / (2 * axes)];
    w.after = padding_[(2 * axis + 1) * count / (2 * axes)];
    if (same_) {
      const int64_t last = (w.in - 1) / w.stride * w.stride;
      const int64_t total = std::max<int64_t>(last + Reach(w) - w.in, 0);
      w.before = total / 2;
      w.after = total - w.before;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Windows> WindowOptions::Over(const Shape& input,
                                            bool ceil_mode) const {
  ASSIGN_OR_RETURN(const Shape kernel, PerAxis("kernel", kernel_, input));
  ASSIGN_OR_RETURN(const Shape stride, PerAxis("stride", stride_, input));
  ASSIGN_OR_RETURN(const Shape dilation, PerAxis("dilation", dilation_, input));
  const int64_t height = input.size() == 2 ? 1 : input[0];
  Windows windows{
      {height, 1, kernel[0], stride[0], dilation[0]},
      {input[input.size() - 2], 1, kernel[1], stride[1], dilation[1]}};
  RETURN_IF_ERROR(Pad(input, windows));
  Shape padded;
  for (ops::Window* w : {&windows.height, &windows.width}) {
    RETURN_IF_ERROR(CountOutputs(*w, ceil_mode));
    padded.push_back(w->in + w->before + w->after);
  }
  padded.push_back(input.back());
  RETURN_IF_ERROR(CheckInnerShape("padded input", padded));
  return windows;
}

}  // namespace reflexd
