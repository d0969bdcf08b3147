#include "core/cpu/products.h"

#include <algorithm>

#include "core/base/give_way.h"
#include "core/cpu/operations.h"

namespace reflexd::cpu {
namespace {

// A panel of this depth fits the first-level cache, and a block of panels with
// a block of lines the second.
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockWidth = 256;
constexpr int64_t kBlockLines = 48;
constexpr int64_t kPackedLineStride = kBlockDepth + 16;

struct Packing {
  alignas(64) float panels[kBlockDepth * kBlockWidth];
  alignas(64) float lines[kBlockLines * kPackedLineStride];
};

// The block of y that starts at (line, column).
MatrixProduct Part(MatrixProduct p, int64_t line, int64_t lines, int64_t column,
                   int64_t columns) {
  p.m = std::min(lines, p.m - line);
  p.n = std::min(columns, p.n - column);
  p.a = p.a.From(line, 0);
  p.b = p.b.From(0, column);
  p.y += line * p.y_stride + column;
  if (p.bias != nullptr) p.bias += column;
  return p;
}

// Adds the products of `depth` inputs from `k` on, for one block of columns.
void MultiplyBlock(const Kernels& kernels, const MatrixProduct& p, int64_t k,
                   int64_t depth, Packing& packing) {
  const int64_t step = kernels.panel_width;
  for (int64_t j = 0; j < p.n; j += step) {
    PackPanel(kernels, p.b.From(k, j), depth, std::min(step, p.n - j),
              packing.panels + j * depth);
  }
  static constexpr int64_t kOneSegment[] = {0};
  for (int64_t i = 0; i < p.m; i += kBlockLines) {
    GiveWay();
    const int64_t count = std::min(kBlockLines, p.m - i);
    MatrixView a = p.a.From(i, k);
    if (a.transposed) {
      kernels.transpose(a.data, a.stride, depth, count, packing.lines,
                        kPackedLineStride);
      a = {packing.lines, kPackedLineStride};
    }
    const float* lines[kBlockLines];
    for (int64_t r = 0; r < count; ++r) lines[r] = a.data + r * a.stride;
    for (int64_t j = 0; j < p.n; j += step) {
      float* y = p.y + i * p.y_stride + j;
      kernels.multiply_panel(
          {.lines = lines,
           .line_count = count,
           .segments = kOneSegment,
           .segment_length = depth,
           .panel = packing.panels + j * depth,
           .width = std::min(step, p.n - j),
           .y = y,
           .y_stride = p.y_stride,
           .bias = k == 0 && p.bias != nullptr ? p.bias + j : nullptr,
           .addend = k > 0 || p.accumulate ? y : nullptr,
           .f = k + depth == p.k ? p.f : Nonlinearity()});
    }
  }
}

void MultiplyAlone(const Kernels& kernels, const MatrixProduct& p,
                   Packing& packing) {
  for (int64_t j = 0; j < p.n; j += kBlockWidth) {
    const MatrixProduct block = Part(p, 0, p.m, j, kBlockWidth);
    for (int64_t k = 0; k < p.k; k += kBlockDepth) {
      MultiplyBlock(kernels, block, k, std::min(kBlockDepth, p.k - k), packing);
    }
  }
}

}  // namespace

void PackPanel(const Kernels& kernels, MatrixView b, int64_t depth,
               int64_t width, float* panel) {
  const int64_t padded = RoundUp(width, kernels.lanes);
  if (padded > width) std::fill_n(panel, depth * padded, 0.0F);
  if (b.transposed) {
    kernels.transpose(b.data, b.stride, width, depth, panel, padded);
  } else {
    kernels.map({}, {panel, padded, depth, width, {{b.data, b.stride}}});
  }
}

void Multiply(const MatrixProduct& p, const Context& context) {
  // Each piece packs its share of both operands, so pieces are few and square.
  const int64_t threads = context.ThreadsFor(p.m * p.k * p.n);
  int64_t lines = p.m;
  int64_t columns = p.n;
  while (PiecesOf(p.m, lines) * PiecesOf(p.n, columns) < threads &&
         std::max(lines, columns) > context.kernels.panel_width) {
    if (lines > columns) {
      lines = RoundUp(PiecesOf(lines, 2), 6);
    } else {
      columns = RoundUp(PiecesOf(columns, 2), context.kernels.panel_width);
    }
    if (lines <= 6 && columns <= context.kernels.panel_width) break;
  }
  const int64_t across = PiecesOf(p.n, columns);
  context.parallel_for.Run(PiecesOf(p.m, lines) * across, [&](int64_t piece) {
    Packing packing;
    MultiplyAlone(context.kernels,
                  Part(p, piece / across * lines, lines,
                       piece % across * columns, columns),
                  packing);
  });
}

void Run(const ops::Dense& op, const ops::Invocation& call,
         const Context& context) {
  Multiply({.m = call.rows * op.lines,
            .k = op.depth,
            .n = op.width,
            .a = {call.inputs[0].data, op.depth},
            .b = {call.inputs[1].data, op.depth, true},
            .y = call.outputs[0].data,
            .y_stride = op.width,
            .bias = call.inputs.size() > 2 ? call.inputs[2].data : nullptr,
            .f = op.f},
           context);
}

void Run(const ops::DenseWeightGradient& op, const ops::Invocation& call,
         const Context& context) {
  Multiply({.m = op.of.width,
            .k = call.rows * op.of.lines,
            .n = op.of.depth,
            .a = {call.inputs[1].data, op.of.width, true},
            .b = {call.inputs[0].data, op.of.depth},
            .y = call.outputs[0].data,
            .y_stride = op.of.depth,
            .accumulate = true},
           context);
}

void Run(const ops::MatMul& op, const ops::Invocation& call,
         const Context& context) {
  const ops::Argument& a = call.inputs[0];
  const ops::Argument& b = call.inputs[1];
  const auto product = [&](int64_t row, int64_t matrix) {
    return MatrixProduct{.m = op.m,
                         .k = op.k,
                         .n = op.n,
                         .a = {a.row(row) + matrix * op.m * op.k,
                               op.transpose_a ? op.m : op.k, op.transpose_a},
                         .b = {b.row(row) + matrix * op.k * op.n,
                               op.transpose_b ? op.k : op.n, op.transpose_b},
                         .y = call.outputs[0].row(row) + matrix * op.m * op.n,
                         .y_stride = op.n};
  };
  const bool one_tall_matrix = b.shared && !a.shared && !op.transpose_a;
  if (op.count == 1 && (call.rows == 1 || one_tall_matrix)) {
    MatrixProduct whole = product(0, 0);
    whole.m *= call.rows;
    return Multiply(whole, context);
  }
  context.Split(call.rows * op.count, op.m * op.k * op.n,
                [&](int64_t first, int64_t end) {
                  Packing packing;
                  for (int64_t i = first; i < end; ++i) {
                    MultiplyAlone(context.kernels,
                                  product(i / op.count, i % op.count), packing);
                  }
                });
}

}  // namespace reflexd::cpu
