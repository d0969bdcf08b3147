#include "core/layers/family.h"

namespace reflexd {
namespace {

// (x, frames) -> frames without the oldest, and then x.
struct History : Layer {
  static constexpr char kType[] = "history";
  int64_t length;

  explicit History(OptionReader& options) : length(options.Integer("length")) {}

  Shape Frames(Shape input) const {
    input.insert(input.begin(), length);
    return input;
  }

  std::vector<CarriedSpec> carried(const Shape& input) const override {
    return {{"frames", Frames(input)}};
  }

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckSizeOption("length", length));
    RETURN_IF_ERROR(CheckInputCount(inputs, 2, 2));
    if (inputs[1] != Frames(inputs[0])) {
      return Invalid("its state must have shape %s but has %s",
                     ShapeText(Frames(inputs[0])), ShapeText(inputs[1]));
    }
    return Signature{{inputs[1]}};
  }

  Terms Emit(const ops::Operands& in) const override {
    Shape one_frame = in.inputs[1].shape;
    one_frame[0] = 1;
    const ops::Term newest = Reshape(in.inputs[0], one_frame);
    if (length == 1) return {newest};
    return {ops::Concat({Slice(in.inputs[1], 0, 1, length - 1), newest}, 0)};
  }
};

}  // namespace

std::vector<LayerEntry> HistoryLayers() { return Entries<History>(); }

}  // namespace reflexd
