#include "core/layers/family.h"
#include "core/layers/windows.h"

namespace reflexd {
namespace {

struct ConvolutionLayer : Layer {
  static constexpr char kType[] = "convolution";
  int64_t filters;
  WindowOptions window;
  int64_t groups;
  bool bias;

  explicit ConvolutionLayer(OptionReader& options)
      : filters(options.Integer("filters")),
        window(options, /*stride_is_kernel=*/false),
        groups(options.Integer("groups", 1)),
        bias(options.Bool("bias", true)) {}

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckImage(inputs));
    RETURN_IF_ERROR(CheckSizeOption("filters", filters));
    RETURN_IF_ERROR(CheckSizeOption("groups", groups));
    const Shape& input = inputs[0];
    if (input.back() % groups != 0 || filters % groups != 0) {
      return Invalid("%d groups must divide both %d channels and %d filters",
                     groups, input.back(), filters);
    }
    ASSIGN_OR_RETURN(const Windows windows, window.Over(input));
    Shape weights = {filters, windows.width.kernel, input.back() / groups};
    if (input.size() == 3) {
      weights.insert(weights.begin() + 1, windows.height.kernel);
    }
    return Signature{
        {windows.Output(input, filters)},
        LinearParameters(weights, bias,
                         windows.height.kernel * windows.width.kernel)};
  }

  Terms Emit(const ops::Operands& in) const override {
    const Windows windows = *window.Over(in.inputs[0].shape);
    Terms operands = in.parameters;
    operands.insert(operands.begin(), Batched(in.inputs[0]));
    return {in.emitter.Emit(
        ops::Convolution{windows.height, windows.width, operands[0].width(),
                         filters, groups, bias},
        operands, in.output_shape)};
  }
};

}  // namespace

std::vector<LayerEntry> ConvolutionLayers() {
  return Entries<ConvolutionLayer>();
}

}  // namespace reflexd
