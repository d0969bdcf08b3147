// Matrix products, in tiles of rows by strips that stay in registers.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_MATMUL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_MATMUL_INL_H_
#undef REFLEXD_CPU_MATMUL_INL_H_
#else
#define REFLEXD_CPU_MATMUL_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "core/cpu/elementwise-inl.h"
#include "core/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr int kRegisters = (HWY_ARCH_ARM_A64 || kLanes == 16) ? 32 : 16;
constexpr int kAccumulators = kRegisters * 3 / 4;
constexpr int kWidestPanel = kRegisters == 32 ? 4 : 3;

// y = x W^T + b for some adjacent strips.
struct Product {
  const float* strips;
  int64_t strip_stride;
  int64_t depth;
  const float* x;  // [rows, depth]
  float* y;
  int64_t y_stride;
  int64_t width;  // Outputs to store; the last strip may be partly unused.
  bool relu;
};

// The weights for input `k` of a strip.
template <Storage kStorage>
HWY_INLINE Vec LoadWeights(const float* strip, int64_t k) {
  const float* weights = strip + kLanes;
  if constexpr (kStorage == Storage::kFp32) {
    return hn::Load(kTag, weights + k * kLanes);
  } else {
    using Narrow = std::conditional_t<kStorage == Storage::kBf16,
                                      hwy::bfloat16_t, hwy::float16_t>;
    return hn::PromoteTo(
        kTag, hn::Load(hn::Rebind<Narrow, Tag>(),
                       reinterpret_cast<const Narrow*>(weights) + k * kLanes));
  }
}

template <int kRows, int kStrips, Storage kStorage = Storage::kFp32>
struct Sums {
  // On Arm an implicit one would be compiled for the wrong instruction set.
  HWY_INLINE Sums() {}

  Vec at[kRows][kStrips];

  // Adds the products of input `k` of each row of `x`.
  HWY_INLINE void Add(const Product& p, const float* x, int64_t k) {
    Vec weights[kStrips];
#pragma GCC unroll 8
    for (int s = 0; s < kStrips; ++s) {
      weights[s] = LoadWeights<kStorage>(p.strips + s * p.strip_stride, k);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Vec input = Splat(x[r * p.depth + k]);
#pragma GCC unroll 8
      for (int s = 0; s < kStrips; ++s) {
        at[r][s] = hn::MulAdd(input, weights[s], at[r][s]);
      }
    }
  }
};

// With kSplit, the products of odd inputs are summed apart and added last.
template <Storage kStorage, int kRows, int kStrips, bool kSplit>
HWY_INLINE void Tile(const Product& p, int64_t first_row) {
  const float* x = p.x + first_row * p.depth;
  Sums<kRows, kStrips, kStorage> sums;
  Sums<kRows, kStrips, kStorage> odd;
#pragma GCC unroll 8
  for (int s = 0; s < kStrips; ++s) {
    const Vec bias = hn::Load(kTag, p.strips + s * p.strip_stride);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      sums.at[r][s] = bias;
      if constexpr (kSplit) odd.at[r][s] = Splat(0);
    }
  }
  int64_t k = 0;
  if constexpr (kSplit || kRows == 1) {
    for (; k + 1 < p.depth; k += 2) {
      sums.Add(p, x, k);
      (kSplit ? odd : sums).Add(p, x, k + 1);
    }
  }
  for (; k < p.depth; ++k) sums.Add(p, x, k);
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    float* y = p.y + (first_row + r) * p.y_stride;
#pragma GCC unroll 8
    for (int s = 0; s < kStrips; ++s) {
      const Vec sum = kSplit ? sums.at[r][s] + odd.at[r][s] : sums.at[r][s];
      StoreUpTo(p.relu ? Relu(sum) : sum, y + s * kLanes,
                s + 1 < kStrips ? kLanes : p.width - s * kLanes);
    }
  }
}

// Covers rows [row, rows) with the tallest tiles that fit.
template <Storage kStorage, int kStrips,
          int kRows = std::min(8, kAccumulators / kStrips), bool kSplit = false>
HWY_NOINLINE void Panel(const Product& product, int64_t row, int64_t rows) {
  const Product p = product;  // A copy that the stores cannot alias.
  if constexpr (kRows == 1) {
    Tile<kStorage, 1, kStrips, kSplit>(p, row);
  } else {
    for (; row + kRows <= rows; row += kRows) {
      Tile<kStorage, kRows, kStrips, kSplit>(p, row);
    }
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < rows)
      Panel<kStorage, kStrips, kFewer, kSplit>(product, row, rows);
  }
}

// For a matrix of one strip, where a row has no other sum to work on while a
// multiply-add completes. The matrix decides this, so the batch does not.
HWY_INLINE void RunLoneStrip(const Product& p, int64_t rows) {
  rows == 1 ? Panel<Storage::kFp32, 1, 1, true>(p, 0, 1)
            : Panel<Storage::kFp32, 1, 4, true>(p, 0, rows);
}

// Runs the first `count` strips of `p`, as many as PanelWidth gave.
template <Storage kStorage>
HWY_INLINE void RunPanel(const Product& p, int64_t count, int64_t rows) {
  if (rows == 1) {
    if (count == 8) return Panel<kStorage, 8, 1>(p, 0, 1);
    if (count == 6) return Panel<kStorage, 6, 1>(p, 0, 1);
    if (count == 4) return Panel<kStorage, 4, 1>(p, 0, 1);
    if (count == 3) return Panel<kStorage, 3, 1>(p, 0, 1);
    if (count == 2) return Panel<kStorage, 2, 1>(p, 0, 1);
    return Panel<kStorage, 1, 1>(p, 0, 1);
  }
  if (count == kWidestPanel) return Panel<kStorage, kWidestPanel>(p, 0, rows);
  if (count == 3) return Panel<kStorage, 3>(p, 0, rows);
  if (count == 2) return Panel<kStorage, 2>(p, 0, rows);
  return Panel<kStorage, 1>(p, 0, rows);
}

HWY_NOINLINE inline void RunNarrowPanel(Storage storage, const Product& p,
                                        int64_t count, int64_t rows) {
  storage == Storage::kBf16 ? RunPanel<Storage::kBf16>(p, count, rows)
                            : RunPanel<Storage::kFp16>(p, count, rows);
}

// How many of `left` strips to take next. A lone row takes more, because it
// needs that many independent sums to hide the latency of a multiply-add.
HWY_INLINE int64_t PanelWidth(int64_t left, int64_t rows) {
  if (rows == 1) {
    if (left >= 8) return left == 12 ? 6 : 8;
    return left >= 6 ? 6 : std::min<int64_t>(left, 4);
  }
  // Leaves no single strip behind, whose tile would be the slowest kind.
  return left == kWidestPanel + 1 ? kWidestPanel - 1
                                  : std::min<int64_t>(left, kWidestPanel);
}

// y = f(x W^T + b), for the `width` outputs that start at strip `first`.
HWY_INLINE void Multiply(const Strips& w, int64_t first, int64_t width,
                         Nonlinearity f, const float* x, int64_t rows, float* y,
                         int64_t y_stride) {
  const int64_t strips = (width + kLanes - 1) / kLanes;
  for (int64_t strip = 0; strip < strips;) {
    const int64_t count = PanelWidth(strips - strip, rows);
    const Product p{.strips = w.data + (first + strip) * w.stride,
                    .strip_stride = w.stride,
                    .depth = w.depth,
                    .x = x,
                    .y = y + strip * kLanes,
                    .y_stride = y_stride,
                    .width = std::min(count * kLanes, width - strip * kLanes),
                    .relu = f.function == Function::kRelu};
    if (w.count == 1) {
      RunLoneStrip(p, rows);
    } else if (w.storage == Storage::kFp32) {
      RunPanel<Storage::kFp32>(p, count, rows);
    } else {
      RunNarrowPanel(w.storage, p, count, rows);
    }
    strip += count;
  }
  if (!AppliedInRegisters(f)) MapInPlace(f, y, y_stride, rows, width);
}

inline void Dense(const Strips& weights, Nonlinearity f, const float* x,
                  int64_t rows, int64_t width, int64_t first, int64_t count,
                  float* y) {
  Multiply(weights, first / kLanes, count, f, x, rows, y + first, width);
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
