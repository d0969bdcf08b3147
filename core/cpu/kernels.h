#pragma once

#include <cstdint>
#include <vector>

#include "core/ops/primitives.h"
#include "core/plan/weight_update.h"

namespace reflexd::cpu {

// The floats in the widest vector of any instruction set, and in a cache line.
inline constexpr int64_t kWidestVector = 16;
// The same for Kernels::panel_width.
inline constexpr int64_t kMaxPanelWidth = 4 * kWidestVector;

enum class Storage { kFp32, kBf16, kFp16 };

// Weights as the kernels read them. Outputs are cut into strips one SIMD
// vector wide; a strip is its bias vector and then a vector for each input.
struct Strips {
  const float* data = nullptr;
  Storage storage = Storage::kFp32;  // Not of the bias, nor of a lone strip.
  int64_t count = 0;
  int64_t depth = 0;   // Inputs.
  int64_t stride = 0;  // Floats from one strip to the next.
};

// A recurrent cell's two matrices. Each vector of hidden units has its gates'
// strips side by side.
struct Cell {
  Strips input;
  Strips recurrent;
  int64_t hidden = 0;
};

// The floats of scratch that a cell kernel needs for each row.
inline constexpr int64_t kCellScratch = 2 * 12 * 16;

// `lines` stretches of `width` results of an elementwise function. y may be
// an argument.
struct MapTile {
  struct Source {
    const float* data = nullptr;
    int64_t line_stride = 0;
    int64_t step = 1;  // 0 repeats one value along a line.
  };
  float* y;
  int64_t y_stride;
  int64_t lines;
  int64_t width;
  Source x[3];
};

// y = lines x panel + bias + addend. A line's inputs lie in segments of equal
// length, which lets a convolution read its windows where they are.
struct PanelProduct {
  const float* const* lines;
  int64_t line_count;
  absl::Span<const int64_t> segments;  // Offsets from a line's pointer.
  int64_t segment_length;
  // For each input, `width` weights, padded to whole vectors and aligned.
  const float* panel;
  int64_t width;  // At most Kernels::panel_width.
  float* y;
  int64_t y_stride;
  const float* bias = nullptr;
  const float* addend = nullptr;  // Laid out like y, which it may be.
  Nonlinearity f;
  // Whether a panel of the same size follows, and is worth fetching meanwhile.
  bool prefetch_next = false;
};

// y = f(lines x weights^T + bias + addend), with weights that are not packed.
struct UnpackedProduct {
  static constexpr int64_t kLineGroup = 4;
  static constexpr int64_t kUnitGroup = 3;
  static constexpr int64_t kMaxLines = 16;
  static constexpr int64_t kSlice = 128;  // Of the depth, for the first cache.

  int64_t padded_lines() const {
    return (lines + kLineGroup - 1) / kLineGroup * kLineGroup;
  }

  const float* x;  // [slices, points, padded lines, kSlice], aligned.
  int64_t lines;
  int64_t depth;  // A multiple of kWidestVector.
  // With one, there is one point. With three to five, a line holds the points
  // of kFiveTaps, and gives four lines of y.
  int64_t taps;
  const float* weights;  // [width, taps, depth]
  int64_t width;
  float* y;
  int64_t y_stride;
  const float* bias;    // Or null.
  const float* addend;  // Or null. Laid out like y.
  Nonlinearity f;
};

// A stretch or a square of cells, to be written as the points of winograd.h.
struct WinogradCells {
  const float* const* cells;
  int64_t channels;  // A multiple of kWidestVector.
  float* points;     // Aligned.
  int64_t stride;    // From one point's channels to the next's.
};

// The sums at a square's points, to be written as y = f(them + bias + addend).
struct WinogradSums {
  const float* points;  // Aligned.
  int64_t stride;
  int64_t filters;  // Whole vectors.
  int64_t height;   // At an image's edge, less than four outputs.
  int64_t width;
  float* y;
  int64_t line_stride;
  int64_t pixel_stride;
  const float* bias;    // Or null.
  const float* addend;  // Or null. Laid out like y.
  Nonlinearity f;
};

// A convolution with one filter for each channel, at one place.
struct DepthwiseWindow {
  const float* x;
  absl::Span<const int64_t> taps;  // Offsets from x.
  const float* weights;            // [taps, channels]
  int64_t channels;
  const float* bias;    // Or null.
  const float* addend;  // Or null.
  float* y;
};

// x [lines, width], with a mean for each column.
struct Centered {
  const float* x;
  const float* mean;
  int64_t lines;
  int64_t width;
};

// The kernels for one instruction set. Buffers are dense, [rows, width], with
// no alignment or padding, and results do not overlap arguments.
//
// The order of each sum depends on its matrix alone, whatever tile computes it,
// and lanes never mix. So a row's bits do not depend on the rest of its batch.
struct Kernels {
  const char* name;
  int lanes;        // Floats in a vector.
  int panel_width;  // A multiple of `lanes`.

  // Computes the outputs [first, first + count) of y [rows, width]. `first` is
  // a multiple of `lanes`.
  void (*dense)(const Strips& weights, Nonlinearity f, const float* x,
                int64_t rows, int64_t width, int64_t first, int64_t count,
                float* y);
  void (*gru)(const Cell& cell, bool fast_tanh, const float* x, const float* h,
              int64_t rows, float* scratch, float* next_h);
  void (*lstm)(const Cell& cell, const float* x, const float* h, const float* c,
               int64_t rows, float* scratch, float* next_h, float* next_c);
  void (*gates)(const ops::Gates& op, const ops::Invocation& call);
  void (*gates_gradient)(const ops::Gates& op, const ops::Invocation& call);

  void (*multiply_panel)(const PanelProduct& product);
  void (*multiply_unpacked)(const UnpackedProduct& product);
  void (*stretch_to_points)(const WinogradCells& cells);  // By kFiveTaps.
  void (*square_to_points)(const WinogradCells& cells);   // By kThreeTaps.
  void (*points_to_square)(const WinogradSums& sums);
  // y[i * y_stride] = bias + line i of x [lines, depth] times `weights`
  void (*dot_lines)(const float* x, int64_t lines, int64_t depth,
                    const float* weights, float bias, float* y,
                    int64_t y_stride);
  void (*depthwise)(const DepthwiseWindow& window);
  // One line of one image. `indices` may be null.
  void (*pool)(const ops::Pool& op, const float* image, int64_t line, float* y,
               float* indices);

  void (*map)(Nonlinearity f, const MapTile& tile);
  // y += scale * x
  void (*add_scaled)(const float* x, float scale, int64_t count, float* y);
  // y[j * y_stride + i] = x[i * x_stride + j]
  void (*transpose)(const float* x, int64_t x_stride, int64_t lines,
                    int64_t width, float* y, int64_t y_stride);

  // y[j] += the sum over i of x [lines, width]
  void (*add_lines)(const float* x, int64_t lines, int64_t width, float* y);
  // y[j] = the largest over i, or the smallest.
  void (*extreme_of_lines)(bool largest, const float* x, int64_t lines,
                           int64_t width, float* y);
  void (*softmax)(const ops::Softmax& op, const float* x, float* y);
  void (*layer_norm)(const ops::LayerNorm& op, const float* x,
                     const float* gamma, const float* beta, float* y);
  // `products` is ops::LayerNormGradient's second result, or null.
  void (*layer_norm_gradient)(const ops::LayerNorm& op, const float* x,
                              const float* gamma, const float* dy, float* dx,
                              float* products);
  // y[j] += the sum over i of (x - mean) times `other`, or squared if null.
  void (*add_centered_products)(const Centered& x, const float* other,
                                float* y);
  // y = (x - mean) gain + shift + other other_gain. `other` may be null.
  void (*rescale)(const Centered& x, const float* gain, const float* shift,
                  const float* other, const float* other_gain, float* y);

  // For the weights [first, end), both multiples of `lanes`.
  void (*update_weights)(WeightUpdate update, int64_t first, int64_t end);

  // Copy `width` floats at `offset` of each row. Those that copy results out
  // clear `finite` for a row that holds a NaN or an infinity.
  void (*gather)(float* const* from, int64_t offset, int64_t rows,
                 int64_t width, float* y);
  void (*scatter)(const float* x, int64_t rows, int64_t width, float* const* to,
                  int64_t offset, uint8_t* finite);
  void (*emit)(const float* x, int64_t rows, int64_t width, float* y,
               uint8_t* finite);
};

// Those that this processor can run, fastest first.
const std::vector<const Kernels*>& SupportedKernels();

}  // namespace reflexd::cpu
