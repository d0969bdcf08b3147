// Pooling over fixed windows, and over adaptive ones.

#include "core/layers/family.h"
#include "core/layers/windows.h"

namespace reflexd {
namespace {

struct Pooling : Layer {
  using enum ops::Pool::Method;
  ops::Pool::Method method;
  bool indices;

  explicit Pooling(OptionReader& options)
      : method(options.Choice("method", {"max", "average"}, 0) == 0 ? kMax
                                                                    : kAverage),
        indices(options.Bool("indices", false)) {
    options.Require(!indices || method == kMax, "indices",
                    "left out of an average");
  }

  virtual absl::StatusOr<Windows> Over(const Shape& input) const = 0;

  absl::StatusOr<Signature> Resolve(Shapes inputs) const override {
    RETURN_IF_ERROR(CheckImage(inputs));
    ASSIGN_OR_RETURN(const Windows windows, Over(inputs[0]));
    RETURN_IF_ERROR(CheckIndexable(windows.height.in * windows.width.in));
    return Signature{std::vector<Shape>(
        indices ? 2 : 1, windows.Output(inputs[0], inputs[0].back()))};
  }

  Terms Emit(const ops::Operands& in) const override {
    const ops::Term x = Batched(in.inputs[0]);
    const Windows windows = *Over(x.shape);
    const bool indexed = indices || (in.differentiable && method == kMax);
    Terms results;
    for (int i = 0; i < (indexed ? 2 : 1); ++i) {
      results.push_back(
          in.emitter.NewBuffer(ops::Buffer::Kind::kValue, in.output_shape));
    }
    in.emitter.EmitInto(
        ops::Pool{method, windows.height, windows.width, x.width()}, {x},
        results);
    results.resize(indices ? 2 : 1);
    return results;
  }
};

struct FixedPool : Pooling {
  static constexpr char kType[] = "pool";
  WindowOptions window;
  bool ceil_mode;

  explicit FixedPool(OptionReader& options)
      : Pooling(options),
        window(options, /*stride_is_kernel=*/true),
        ceil_mode(options.Bool("ceil_mode", false)) {
    if (options.Bool("count_include_pad", true) && method == kAverage) {
      method = kAverageWithPadding;
    }
  }

  absl::StatusOr<Windows> Over(const Shape& input) const override {
    ASSIGN_OR_RETURN(const Windows windows, window.Over(input, ceil_mode));
    for (const ops::Window& w : {windows.height, windows.width}) {
      // Only a window that starts in the padding can miss the input.
      int64_t position = 0;
      while (position + 1 < w.out && position * w.stride < w.before &&
             w.At(position).count > 0) {
        ++position;
      }
      if (w.At(position).count <= 0 || w.At(w.out - 1).count <= 0) {
        return Invalid("a window holds nothing but padding; use less");
      }
    }
    return windows;
  }
};

struct AdaptivePool : Pooling {
  static constexpr char kType[] = "adaptive_pool";
  Shape output_size;

  explicit AdaptivePool(OptionReader& options)
      : Pooling(options), output_size(options.Integers("output_size")) {}

  absl::StatusOr<Windows> Over(const Shape& input) const override {
    ASSIGN_OR_RETURN(const Shape out,
                     PerAxis("output_size", output_size, input));
    return Windows{
        {.in = input.size() == 2 ? 1 : input[0],
         .out = out[0],
         .adaptive = true},
        {.in = input[input.size() - 2], .out = out[1], .adaptive = true}};
  }
};

}  // namespace

std::vector<LayerEntry> PoolLayers() {
  return Entries<FixedPool, AdaptivePool>();
}

}  // namespace reflexd
