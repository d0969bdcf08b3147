// Convolutions and pools, which ONNX has with the channels first.

#include <algorithm>

#include "core/base/status.h"
#include "core/exports/onnx_builder.h"

namespace reflexd::exports {
namespace {

// Runs an operator on the op's image, with `others` as its further inputs.
Rows OverWindows(const char* type, const ops::Window& h, const ops::Window& w,
                 int64_t channels, int64_t filters, const ops::Op& op,
                 std::vector<std::string> others,
                 OnnxBuilder::Attributes attributes, OnnxBuilder& b) {
  const Rows x = b.Get(op.inputs[0], {h.in, w.in, channels});
  others.insert(others.begin(),
                b.Add("Transpose", {x.name}, {{"perm", Shape{0, 3, 1, 2}}}));
  attributes["kernel_shape"] = Shape{h.kernel, w.kernel};
  attributes["strides"] = Shape{h.stride, w.stride};
  attributes["pads"] = Shape{h.before, w.before, h.after, w.after};
  if (h.dilation * w.dilation > 1) {
    attributes["dilations"] = Shape{h.dilation, w.dilation};
  }
  return {b.Add("Transpose", {b.Add(type, others, attributes)},
                {{"perm", Shape{0, 2, 3, 1}}}),
          {h.out, w.out, filters},
          x.batched};
}

// Whether ONNX's own pools move like this, in every runtime. An adaptive window
// that has a fixed equal becomes that.
bool MakePlain(ops::Window& w, bool average) {
  if (w.adaptive && w.in % w.out == 0) {
    w = {w.in, w.out, w.in / w.out, w.in / w.out};
  }
  return !w.adaptive && w.reach() <= w.in + w.before + w.after &&
         std::max(w.before, w.after) < w.kernel &&
         (w.dilation == 1 || !average);
}

// Pools axis 1 or 2 of an image, by a table of each window's cells.
absl::Status PoolAxis(ops::Pool::Method method, const ops::Window& w,
                      int64_t axis, Rows& x, OnnxBuilder& b) {
  const int64_t most = w.adaptive ? w.in / w.out + 2 : std::min(w.kernel, w.in);
  if (!b.TakeTableRoom(w.out * most)) {
    return absl::FailedPreconditionError(
        "its windows are irregular, and too many to list");
  }
  Shape cells;
  std::vector<float> shares;
  for (int64_t place = 0; place < w.out; ++place) {
    const ops::Taps taps = w.At(place);
    const auto divisor = static_cast<float>(
        method == ops::Pool::Method::kAverage ? taps.count : taps.padded);
    for (int64_t i = 0; i < most; ++i) {
      cells.push_back(taps.first + std::min(i, taps.count - 1) * w.dilation);
      shares.push_back(i < taps.count ? 1 / divisor : 0);
    }
  }
  const std::string windows = b.Add(
      "Gather", {x.name, b.Integers(cells, {w.out, most})}, {{"axis", axis}});
  x.shape[axis - 1] = w.out;
  if (method == ops::Pool::Method::kMax) {
    x.name = b.Add("ReduceMax", {windows},
                   {{"axes", Shape{axis + 1}}, {"keepdims", int64_t{0}}});
    return absl::OkStatus();
  }
  Shape shape = {w.out, most};
  shape.resize(5 - axis, 1);
  x.name = b.Add("ReduceSum",
                 {b.Add("Mul", {windows, b.Floats(shares, shape)}),
                  b.Integers({axis + 1})},
                 {{"keepdims", int64_t{0}}});
  return absl::OkStatus();
}

std::string AddFilters(const ops::Convolution& c,
                       absl::Span<const float> stored, OnnxBuilder& b) {
  const int64_t depth = c.channels / c.groups;
  const int64_t taps = c.height.kernel * c.width.kernel;
  std::vector<float> weights(stored.size());
  for (int64_t at = 0; at < std::ssize(weights); ++at) {
    const int64_t filter = at / (taps * depth);
    weights[(filter * depth + at % depth) * taps + at / depth % taps] =
        stored[at];
  }
  return b.Floats(weights, {c.filters, depth, c.height.kernel, c.width.kernel});
}

}  // namespace

Rows OnnxConvolution(const ops::Convolution& c, const ops::Op& op,
                     OnnxBuilder& b) {
  std::string& filters = b.Filters(op.inputs[1]);
  if (filters.empty()) filters = AddFilters(c, b.Values(op.inputs[1]), b);
  std::vector<std::string> others = {filters};
  if (c.bias) others.push_back(b.Shared(op.inputs[2], {c.filters}));
  return OverWindows("Conv", c.height, c.width, c.channels, c.filters, op,
                     others, {{"group", c.groups}}, b);
}

absl::StatusOr<Rows> OnnxPool(ops::Pool pool, const ops::Op& op,
                              OnnxBuilder& b) {
  using enum ops::Pool::Method;
  if (op.outputs.size() > 1) {
    return absl::FailedPreconditionError(
        "a pool's indices are not written; set 'indices' to false");
  }
  const bool average = pool.method != kMax;
  if (MakePlain(pool.height, average) && MakePlain(pool.width, average)) {
    OnnxBuilder::Attributes attributes;
    if (pool.method == kAverageWithPadding) {
      attributes["count_include_pad"] = int64_t{1};
    }
    return OverWindows(average ? "AveragePool" : "MaxPool", pool.height,
                       pool.width, pool.channels, pool.channels, op, {},
                       attributes, b);
  }
  Rows x = b.Get(op.inputs[0], {pool.height.in, pool.width.in, pool.channels});
  RETURN_IF_ERROR(PoolAxis(pool.method, pool.height, 1, x, b));
  RETURN_IF_ERROR(PoolAxis(pool.method, pool.width, 2, x, b));
  return x;
}

}  // namespace reflexd::exports
