// Convolution, pooling and resizing, of [N, C, L] and [N, C, H, W].

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/onnx/trace/node_reader.h"

namespace reflexd::onnx_import {
namespace {

Ref Image(Program& p, NodeReader& node) {
  const Ref x = node.Input(0);
  if ((x->rank() != 3 && x->rank() != 4) || x->size() == 0) {
    Refuse("it has shape %s, and only one or two spatial axes are supported",
           ShapeText(x->shape));
  }
  return p.Cast(x, Type::kFloat);
}

Ints Lengths(NodeReader& node, const char* name, Ints fallback, int64_t count,
             int64_t least) {
  const Ints list = node.List(name, std::move(fallback));
  if (std::ssize(list) != count || std::ranges::min(list) < least ||
      std::ranges::max(list) > kMaxValueSize) {
    Refuse("attribute '%s' must be %d numbers from %d to %d", name, count,
           least, kMaxValueSize);
  }
  return list;
}

int64_t Extent(const Window& window, size_t axis) {
  return (window.kernel[axis] - 1) * window.dilation[axis] + 1;
}

Window ReadWindow(NodeReader& node, Ref x, const Ints& kernel) {
  const int64_t axes = x->rank() - 2;
  const Ints pads = Lengths(node, "pads", Ints(2 * axes), 2 * axes, 0);
  Window window{Lengths(node, "kernel_shape", kernel, axes, 1),
                Lengths(node, "strides", Ints(axes, 1), axes, 1),
                Lengths(node, "dilations", Ints(axes, 1), axes, 1),
                {pads.begin(), pads.begin() + axes},
                {pads.begin() + axes, pads.end()}};
  if (!kernel.empty() && window.kernel != kernel) {
    Refuse("its kernel_shape is not that of its weights");
  }
  const std::string mode = node.Text("auto_pad", "NOTSET");
  if (mode == "NOTSET" || mode.empty()) return window;
  if (mode != "VALID" && ((mode != "SAME_UPPER" && mode != "SAME_LOWER") ||
                          node.op() == "ConvTranspose")) {
    Refuse("auto_pad %s is not supported", Quote(mode));
  }
  for (int64_t i = 0; i < axes; ++i) {
    const int64_t left_over = (x->shape[i + 2] - 1) % window.stride[i] + 1;
    const int64_t total =
        mode == "VALID" ? 0
                        : std::max<int64_t>(0, Extent(window, i) - left_over);
    window.before[i] = (mode == "SAME_LOWER" ? total + 1 : total) / 2;
    window.after[i] = total - window.before[i];
  }
  return window;
}

Shape WindowedShape(Ref x, int64_t channels, const Window& window) {
  Shape shape = {x->shape[0], channels};
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    const int64_t to_end = window.before[i] + x->shape[i + 2];
    const int64_t room = to_end + window.after[i] - Extent(window, i);
    const int64_t stride = window.stride[i];
    if (room < 0) {
      Refuse("its window is larger than shape %s", ShapeText(x->shape));
    }
    int64_t count = (window.ceil_mode ? room + stride - 1 : room) / stride + 1;
    // As in PyTorch, a window that rounding adds does not start in the padding.
    if (window.ceil_mode && (count - 1) * stride >= to_end) --count;
    shape.push_back(count);
  }
  return shape;
}

Ref Weights(Program& p, NodeReader& node, Ref x) {
  const Ref weights = node.Known(1);
  if (weights->rank() != x->rank() || weights->size() == 0) {
    Refuse("weights of %s do not fit shape %s", ShapeText(weights->shape),
           ShapeText(x->shape));
  }
  return p.Cast(weights, Type::kFloat);
}

Ref Convolve(Program& p, NodeReader& node, Ref x, Ref weights,
             const Window& window) {
  const int64_t groups = node.Int("group", 1);
  const int64_t filters = weights->shape[0];
  if (groups < 1 || filters % groups != 0 ||
      weights->shape[1] * groups != x->shape[1]) {
    Refuse("weights of %s in %d groups do not fit shape %s",
           ShapeText(weights->shape), groups, ShapeText(x->shape));
  }
  Refs inputs = {x, weights};
  if (node.OptionalInput(2) != nullptr) {
    inputs.push_back(p.Reshape(p.Cast(node.Known(2), Type::kFloat), {filters}));
  }
  return p.Make({.op = Op::kConvolution,
                 .shape = WindowedShape(x, filters, window),
                 .inputs = inputs,
                 .window = window});
}

Ref Conv(Program& p, NodeReader& node) {
  const Ref x = Image(p, node);
  const Ref weights = Weights(p, node, x);
  const Ints kernel(weights->shape.begin() + 2, weights->shape.end());
  return Convolve(p, node, x, weights, ReadWindow(node, x, kernel));
}

// A convolution, with the kernel mirrored, of the input spread out with zeros.
Ref ConvTranspose(Program& p, NodeReader& node) {
  Ref x = Image(p, node);
  Ref weights = Weights(p, node, x);
  const int64_t axes = x->rank() - 2;
  Window window =
      ReadWindow(node, x, {weights->shape.begin() + 2, weights->shape.end()});
  const Ints extra = Lengths(node, "output_padding", Ints(axes), axes, 0);
  const int64_t groups = node.Int("group", 1);
  if (groups < 1 || x->shape[1] % groups != 0) {
    Refuse("its channels do not make %d groups", groups);
  }
  Shape shape = weights->shape;
  weights = p.Transpose(p.Reshape(weights, {groups, shape[0] / groups, shape[1],
                                            ElementCount(window.kernel)}),
                        {0, 2, 1, 3});
  shape[0] = groups * weights->shape[1];
  shape[1] = weights->shape[2];
  const int64_t cells = weights->shape[3];
  weights = p.Reshape(p.Slice(weights, 3, cells - 1, cells, -1), shape);

  Ints before(x->rank());
  Ints after(x->rank());
  for (int64_t i = 0; i < axes; ++i) {
    const int64_t axis = i + 2;
    const int64_t gap = window.stride[i] - 1;
    Shape spread = x->shape;
    Shape apart = x->shape;
    apart.insert(apart.begin() + axis + 1, 1);
    Ints gaps(apart.size());
    gaps[axis + 1] = gap;
    spread[axis] *= gap + 1;
    x = p.Reshape(
        p.Pad(p.Reshape(x, apart), Ints(apart.size()), gaps, p.Scalar(0)),
        spread);
    before[axis] = Extent(window, i) - 1 - window.before[i];
    after[axis] = Extent(window, i) - 1 - window.after[i] + extra[i] - gap;
  }
  window.stride = Ints(axes, 1);
  window.before = window.after = Ints(axes);
  return Convolve(p, node, p.Pad(x, before, after, p.Scalar(0)), weights,
                  window);
}

Ref Pool(Program& p, NodeReader& node) {
  node.Ignore({"storage_order"});  // Of the indices, which are not made.
  const Ref x = Image(p, node);
  Window window = ReadWindow(node, x, {});
  window.ceil_mode = node.Int("ceil_mode", 0) != 0;
  window.count_padding = node.Int("count_include_pad", 0) != 0;
  const Ref pooled =
      p.Make({.op = Op::kPool,
              .shape = WindowedShape(x, x->shape[1], window),
              .inputs = {x},
              .function = node.op() == "MaxPool" ? "max" : "average",
              .window = window});
  return p.Cast(pooled, node.Input(0)->type);
}

// How one axis of a Resize maps its output to its input. In float, as in ONNX
// Runtime, since rounding decides which neighbour is the nearest.
struct Resampling {
  std::string coordinates;
  std::string rounding;
  int64_t from = 0;
  int64_t to = 0;
  float scale = 1;

  float Source(int64_t index) const {
    const auto place = static_cast<float>(index);
    const auto last = static_cast<float>(from - 1);
    float source = 0;
    if (coordinates == "asymmetric") {
      source = place / scale;
    } else if (coordinates == "tf_half_pixel_for_nn") {
      source = (place + 0.5F) / scale;
    } else if (coordinates == "align_corners") {
      if (to > 1) source = place * last / static_cast<float>(to - 1);
    } else if (coordinates == "half_pixel" ||
               coordinates == "pytorch_half_pixel") {
      if (to > 1 || coordinates == "half_pixel") {
        source = (place + 0.5F) / scale - 0.5F;
      }
    } else {
      Refuse("the coordinate mode %s is not supported", Quote(coordinates));
    }
    return std::clamp(source, 0.0F, last);
  }

  int64_t Nearest(int64_t index) const {
    const float source = Source(index);
    if (rounding == "floor") return static_cast<int64_t>(source);
    if (rounding == "ceil") return static_cast<int64_t>(std::ceil(source));
    if (rounding == "round_prefer_ceil") return std::llround(source);
    if (rounding != "round_prefer_floor") {
      Refuse("the nearest mode %s is not supported", Quote(rounding));
    }
    return static_cast<int64_t>(std::ceil(source - 0.5F));
  }
};

Ref Interpolate(Program& p, Ref x, int64_t axis, const Resampling& map) {
  const auto neighbour = [&](int64_t step) {
    const Ref places = p.Integers({map.to}, [&](int64_t i) {
      return std::min(static_cast<int64_t>(map.Source(i)) + step, map.from - 1);
    });
    return p.Gather(x, places, axis);
  };
  Shape along(x->rank(), 1);
  along[axis] = map.to;
  const Ref share = p.Floats(along, [&](int64_t i) {
    return map.Source(i) - std::floor(map.Source(i));
  });
  const Ref low = neighbour(0);
  return p.Add(low, p.Mul(p.Sub(neighbour(1), low), share));
}

// A scale for each resized axis, or else null.
Ref ScalesOf(Program& p, NodeReader& node) {
  if (const Attribute* list = node.Find("scales")) {
    return p.Floats({std::ssize(list->floats)},
                    [&](int64_t i) { return list->floats[i]; });
  }
  const size_t index = node.opset() < 11 ? 1 : 2;
  const Ref scales = node.OptionalInput(index);
  return scales != nullptr && scales->size() > 0 ? node.Known(index) : nullptr;
}

Ref Resize(Program& p, NodeReader& node) {
  node.Ignore({"cubic_coeff_a", "exclude_outside", "extrapolation_value"});
  node.OptionalInput(1);  // The region, which no supported mode reads.
  Ref x = node.Input(0);
  const std::string mode = node.Text("mode", "nearest");
  if ((mode != "nearest" && (mode != "linear" || x->type != Type::kFloat)) ||
      node.Int("antialias", 0) != 0 ||
      node.Text("keep_aspect_ratio_policy", "stretch") != "stretch") {
    Refuse(
        "only nearest and linear resizing are supported, without antialias or "
        "a kept aspect ratio");
  }
  const Ints axes = Axes(node.List("axes", Iota(x->rank())), x->rank());
  const Ref scales = ScalesOf(p, node);
  const Ints sizes = scales == nullptr ? node.KnownInts(3) : Ints();
  if ((scales ? scales->size() : std::ssize(sizes)) != std::ssize(axes) ||
      x->size() == 0) {
    Refuse("it needs a scale or a size for each axis");
  }
  const bool early = node.opset() < 11;
  Resampling map{node.Text("coordinate_transformation_mode",
                           early ? "asymmetric" : "half_pixel"),
                 node.Text("nearest_mode", "round_prefer_floor")};
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    map.from = x->shape[axes[i]];
    const auto from = static_cast<float>(map.from);
    map.scale = scales ? scales->at(i) : static_cast<float>(sizes[i]) / from;
    if (!(map.scale > 0 && map.scale * from <= kLargestWhole)) {
      Refuse("a scale of %g is beyond the limit of 2^24 entries", map.scale);
    }
    if (map.scale == 1) continue;
    map.to = scales ? static_cast<int64_t>(map.scale * from) : sizes[i];
    if (early) map.rounding = map.scale < 1 ? "ceil" : "floor";
    const auto nearest = [&](int64_t place) { return map.Nearest(place); };
    x = mode == "linear" ? Interpolate(p, x, axes[i], map)
                         : p.Gather(x, p.Integers({map.to}, nearest), axes[i]);
  }
  return x;
}

}  // namespace

void AddImageOperators(Operators& operators) {
  operators.insert({{"AveragePool", Pool},
                    {"Conv", Conv},
                    {"ConvTranspose", ConvTranspose},
                    {"MaxPool", Pool},
                    {"Resize", Resize},
                    {"Upsample", Resize}});
}

}  // namespace reflexd::onnx_import
