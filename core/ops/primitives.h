#pragma once

// The few operations that backends implement. Every layer and every gradient
// is written in them, and reference.cc defines them.
//
// Sizes and shapes are those of one row. An operand is either batched, with a
// copy for each row, or shared by all rows, as a parameter is. Operands are
// batched unless marked S (shared) or E (either). `+=` marks a shared result
// that the operation adds to, summing over all rows.

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "core/graph/tensor.h"
#include "core/ops/function.h"
#include "core/ops/window.h"

namespace reflexd::ops {

// (a E, [b E], [c E]) -> y [extents], broadcast. The last stride is 0 or 1.
struct Map {
  Nonlinearity f;
  Shape extents;               // At least one.
  std::vector<Shape> strides;  // For each input, for each extent.
};

// Element i of a block lies at offset + the sum of i[axis] * strides[axis].
struct Strided {
  int64_t offset = 0;
  Shape strides;  // May be negative.
};

// (an input E for each piece) -> y. No element is read or written twice by a
// piece, and the pieces do not overlap in y.
struct Rearrange {
  struct Piece {
    Shape extents;  // At least one.
    Strided from;
    Strided to;
  };
  std::vector<Piece> pieces;
  std::optional<float> fill;  // For the rest of y. Unset if there is no rest.
};

// (x [outer, length, inner]) -> y [outer, inner]. The first of a tie wins, and
// any NaN gives NaN, even for an index.
struct Reduce {
  enum class Method { kSum, kMean, kMax, kMin, kArgMax, kArgMin };
  Method method = Method::kSum;
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
};

// (x [lines, width]) -> total [width] +=
struct SumRows {
  int64_t lines = 1;
  int64_t width = 1;
};

// (x [lines, depth], weights S [width, depth], [bias S [width]])
//   -> y [lines, width] = f(x weights^T + bias)
struct Dense {
  int64_t lines = 1;
  int64_t depth = 1;
  int64_t width = 1;
  Nonlinearity f;  // Of one argument.
};

// (x, dy) -> dweights +=
struct DenseWeightGradient {
  Dense of;
};

// (a E [count, m, k], b E [count, k, n]) -> y [count, m, n]. A transposed
// operand is stored as [count, k, m] or [count, n, k].
struct MatMul {
  int64_t count = 1;
  int64_t m = 1;
  int64_t k = 1;
  int64_t n = 1;
  bool transpose_a = false;
  bool transpose_b = false;
};

// (x [lines, width]) -> y
struct Softmax {
  int64_t lines = 1;
  int64_t width = 1;
  bool empty_is_zero = false;  // For a line that is all -inf; otherwise NaN.
};

// (x [lines, width], gamma S [width], beta S [width]) -> y
struct LayerNorm {
  int64_t lines = 1;
  int64_t width = 1;
  float epsilon = 0;
};

// (x, gamma S, dy) -> dx, [dy times the normalized x, whose lines add up to
// dgamma]
struct LayerNormGradient {
  LayerNorm of;
};

// Normalizes by the statistics of all rows' lines, of which it needs two.
// (x [lines, width], gamma S, beta S) -> y, mean S, 1 / deviation S,
// running mean S, running variance S. The last two are updated in place.
struct BatchNorm {
  int64_t lines = 1;
  int64_t width = 1;
  float epsilon = 0;
  float momentum = 0;
};

// (x, gamma S, mean S, 1 / deviation S, dy) -> dx, dgamma +=, dbeta +=
struct BatchNormGradient {
  BatchNorm of;
};

// (x [height.in, width.in, channels],
//  weights S [filters, height.kernel, width.kernel, channels / groups],
//  [bias S [filters]], [residual, shaped like y])
//   -> y [height.out, width.out, filters] = f(products + bias + residual)
struct Convolution {
  Window height;
  Window width;
  int64_t channels = 1;
  int64_t filters = 1;
  int64_t groups = 1;
  bool bias = false;
  bool residual = false;
  Nonlinearity f;  // Of one argument.

  // The products in one sum.
  int64_t depth() const {
    return height.kernel * width.kernel * (channels / groups);
  }
};

// (dy, weights S) -> dx. Like the next, it ignores the bias, residual and f.
struct ConvolutionInputGradient {
  Convolution of;
};

// (x, dy) -> dweights +=
struct ConvolutionWeightGradient {
  Convolution of;
};

// (x [height.in, width.in, channels]) -> y [height.out, width.out, channels],
// and for kMax optionally each winner's h * width.in + w. The first of a tie
// wins, and the last NaN. Every window has a real cell.
struct Pool {
  enum class Method { kMax, kAverage, kAverageWithPadding };
  Method method = Method::kMax;
  Window height;
  Window width;
  int64_t channels = 1;
};

// (dy, and for kMax the indices) -> dx
struct PoolGradient {
  Pool of;
};

// (table E [outer, length, inner], ids [count]) -> y [outer, count, inner].
// An id that is not a whole number in range gives NaN.
struct Lookup {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
  int64_t count = 1;
  bool wrap = false;        // Whether ids may count back from the end.
  int64_t padding_id = -1;  // Its entry gets no gradient.

  // The entry that `id` names, or -1.
  int64_t EntryOf(float id) const {
    const auto limit = static_cast<float>(length);
    if (!(id < limit && id >= (wrap ? -limit : 0))) return -1;
    const auto entry = static_cast<int64_t>(id);
    if (static_cast<float>(entry) != id) return -1;
    return entry < 0 ? entry + length : entry;
  }
};

// (ids, dy) -> dtable: written if it is batched, and += if it is shared.
struct LookupGradient {
  Lookup of;
};

// (x [size], turn [1]) -> entry `turn` of all [turns, size]. The other entries
// stay as they are. Only a loop that repeats has this.
struct Collect {
  int64_t size = 1;
};

// A recurrent cell after its two products, a from the input and u from h.
// GRU: (a, u [3 hidden], h) -> h'. LSTM: (a, u [4 hidden], c) -> h', c'.
struct Gates {
  enum class Kind { kGru, kFastGru, kLstm };
  Kind kind = Kind::kGru;
  int64_t hidden = 1;

  int count() const { return kind == Kind::kLstm ? 4 : 3; }
};

// GRU: (a, u, h, dh') -> da, dh, du. LSTM: (a, u, c, dh', dc') -> da, dc; its
// du is da.
struct GatesGradient {
  Gates of;
};

// Two Dense and their Gates in one, for serving.
// (x [depth], h, [c], weights_input S, weights_hidden S, bias_input S,
// bias_hidden S) -> h', [c']
struct Cell {
  Gates gates;
  int64_t depth = 1;
};

// () -> a dropout mask: 0 where NoiseAt(the call's key, stream, the element's
// index among all rows) < rate, and otherwise 1 / (1 - rate).
struct Noise {
  float rate = 0;
  uint64_t stream = 0;
};

using Primitive =
    std::variant<Map, Rearrange, Reduce, SumRows, Dense, DenseWeightGradient,
                 MatMul, Softmax, LayerNorm, LayerNormGradient, BatchNorm,
                 BatchNormGradient, Convolution, ConvolutionInputGradient,
                 ConvolutionWeightGradient, Pool, PoolGradient, Lookup,
                 LookupGradient, Collect, Gates, GatesGradient, Cell, Noise>;

// One operand, in the memory of the device that runs the call.
struct Argument {
  float* data = nullptr;
  int64_t size = 0;
  bool shared = false;

  int64_t row_stride() const { return shared ? 0 : size; }
  float* row(int64_t index) const { return data + index * row_stride(); }
};

// A primitive's operands for some rows. No result overlaps an input.
struct Invocation {
  int64_t rows = 0;
  absl::Span<const Argument> inputs;
  absl::Span<const Argument> outputs;
  uint64_t key = 0;  // For Noise.
};

// The strides of a row-major shape.
Shape DenseStrides(const Shape& shape);

// Drops extents of 1, and merges neighbours that every list of strides walks
// as one. At least one extent remains.
void Coalesce(Shape& extents, absl::Span<Shape* const> strides);

}  // namespace reflexd::ops
