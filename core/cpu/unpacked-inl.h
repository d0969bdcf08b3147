// The product of a few lines with large weights, which are read where they lie.
// Vectors run along the depth.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_UNPACKED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_UNPACKED_INL_H_
#undef REFLEXD_CPU_UNPACKED_INL_H_
#else
#define REFLEXD_CPU_UNPACKED_INL_H_
#endif

#include <cstring>

#include "core/cpu/matmul-inl.h"
#include "core/cpu/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr int64_t kDotLines = UnpackedProduct::kLineGroup;
constexpr int64_t kDotUnits = UnpackedProduct::kUnitGroup;
constexpr int64_t kSlice = UnpackedProduct::kSlice;
constexpr int64_t kDotPoints = kFiveTaps.kPoints;

using LineSums = float[kDotUnits][kLanes];

// The rows of the next slice of weights, which are fetched from memory during
// the work on this one. Fetching is spread over all of that work, since too
// much at once stalls the loads. The last row repeats.
struct RowsAhead {
  HWY_INLINE const float* Next() {
    const float* row = next;
    if (--left > 0) next += stride;
    return row;
  }

  const float* next;
  int64_t stride;
  int64_t left;
};

// One loop's share of them.
template <int kCount>
struct FetchedRows {
  HWY_INLINE explicit FetchedRows(RowsAhead& ahead) {
#pragma GCC unroll 4
    for (const float*& row : rows) row = ahead.Next();
  }
  HWY_INLINE void Fetch(int64_t k) const {
#pragma GCC unroll 4
    for (const float* row : rows) __builtin_prefetch(row + k);
  }

  const float* rows[kCount];
};

template <int kFetchedRows>
HWY_INLINE void AddSlice(const float* x, const float* const (&w)[kDotUnits],
                         int64_t count, RowsAhead& ahead, LineSums* totals) {
  const FetchedRows<kFetchedRows> fetched(ahead);
  Sums<kDotLines, kDotUnits> sums;
#pragma GCC unroll 4
  for (int r = 0; r < kDotLines; ++r) {
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u)
      sums.at[r][u] = hn::Load(kTag, totals[r][u]);
  }
  for (int64_t k = 0; k < count; k += kLanes) {
    fetched.Fetch(k);
    Vec weights[kDotUnits];
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u) weights[u] = hn::LoadU(kTag, w[u] + k);
#pragma GCC unroll 4
    for (int r = 0; r < kDotLines; ++r) {
      const Vec input = hn::Load(kTag, x + r * kSlice + k);
#pragma GCC unroll 4
      for (int u = 0; u < kDotUnits; ++u)
        sums.at[r][u] = hn::MulAdd(input, weights[u], sums.at[r][u]);
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kDotLines; ++r) {
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u)
      hn::Store(sums.at[r][u], kTag, totals[r][u]);
  }
}

// A slice of one unit's taps at the points of kFiveTaps, but for 0 and
// infinity, where they are the first and the fifth tap. Missing taps are zero.
HWY_INLINE void TapsToPoints(const float* w, int64_t taps, int64_t depth,
                             int64_t count, RowsAhead& ahead,
                             float (*points)[kSlice]) {
  static_assert(kFiveTaps.p == std::array{1.0, 2.0, 0.5});
  HWY_ALIGN static constexpr float kZeros[kSlice] = {};
  const float* fourth = taps > 3 ? w + 3 * depth : kZeros;
  const float* fifth = taps > 4 ? w + 4 * depth : kZeros;
  const FetchedRows<3> fetched(ahead);
  for (int64_t k = 0; k < count; k += kLanes) {
    fetched.Fetch(k);
    const Vec w0 = hn::LoadU(kTag, w + k);
    const Vec w1 = hn::LoadU(kTag, w + depth + k);
    const Vec w2 = hn::LoadU(kTag, w + 2 * depth + k);
    const Vec w3 = hn::LoadU(kTag, fourth + k);
    const Vec w4 = hn::LoadU(kTag, fifth + k);
    hn::Store(w0 + w2 + w4 + (w1 + w3), kTag, points[0] + k);
    hn::Store(w0 + w2 + w4 - (w1 + w3), kTag, points[1] + k);
#pragma GCC unroll 2
    for (int64_t pair = 1; pair < 3; ++pair) {
      const Vec p = Splat(pair == 1 ? 2 : 0.5F);
      const Vec square = Splat(pair == 1 ? 4 : 0.25F);
      const Vec even = hn::MulAdd(hn::MulAdd(w4, square, w2), square, w0);
      const Vec odd = hn::MulAdd(w3, square, w1);
      hn::Store(hn::MulAdd(p, odd, even), kTag, points[2 * pair] + k);
      hn::Store(hn::NegMulAdd(p, odd, even), kTag, points[2 * pair + 1] + k);
    }
  }
}

// `totals` is [points, lines]. The last group repeats its last unit.
template <bool kWinograd>
HWY_NOINLINE void SumUnitGroup(const UnpackedProduct& product, int64_t unit,
                               LineSums* totals) {
  const UnpackedProduct p = product;  // A copy that the stores cannot alias.
  constexpr int64_t kPoints = kWinograd ? kDotPoints : 1;
  const int64_t lines = p.padded_lines();
  const int64_t unit_size = p.taps * p.depth;
  const int64_t points =
      kWinograd && p.taps < kFiveTaps.kTaps ? kPoints - 1 : kPoints;
  for (int64_t k = 0; k < p.depth; k += kSlice) {
    const int64_t count = std::min(kSlice, p.depth - k);
    const int64_t next =
        k + kSlice < p.depth ? k + kSlice : kDotUnits * unit_size;
    RowsAhead ahead{p.weights + unit * unit_size + next, p.depth,
                    kDotUnits * p.taps};
    const float* taps[kDotUnits];
    alignas(64) float between[kDotUnits][kDotPoints - 2][kSlice];
    for (int u = 0; u < kDotUnits; ++u) {
      taps[u] = p.weights + std::min(unit + u, p.width - 1) * unit_size + k;
      if constexpr (kWinograd)
        TapsToPoints(taps[u], p.taps, p.depth, count, ahead, between[u]);
    }
    for (int64_t point = 0; point < points; ++point) {
      const float* w[kDotUnits];
#pragma GCC unroll 4
      for (int u = 0; u < kDotUnits; ++u) {
        w[u] = point == 0             ? taps[u]
               : point + 1 == kPoints ? taps[u] + 4 * p.depth
                                      : between[u][point - 1];
      }
      for (int64_t line = point * lines; line < (point + 1) * lines;
           line += kDotLines) {
        const float* x = p.x + k * kPoints * lines + line * kSlice;
        if (kWinograd || lines >= kDotLines * kDotUnits) {
          AddSlice<1>(x, w, count, ahead, totals + line);
        } else {
          AddSlice<kDotUnits>(x, w, count, ahead, totals + line);
        }
      }
    }
  }
}

HWY_INLINE void StoreTotal(const UnpackedProduct& p, int64_t place,
                           int64_t unit, Vec lanes) {
  const int64_t at = place * p.y_stride + unit;
  float sum = hn::GetLane(hn::SumOfLanes(kTag, lanes));
  if (p.bias != nullptr) sum += p.bias[unit];
  if (p.addend != nullptr) sum += p.addend[at];
  p.y[at] = sum;
}

inline void MultiplyUnpacked(const UnpackedProduct& p) {
  const bool winograd = p.taps > 1;
  const int64_t point_stride = p.padded_lines() * kDotUnits * kLanes;
  alignas(64) LineSums totals[kDotPoints * UnpackedProduct::kMaxLines];
  for (int64_t unit = 0; unit < p.width; unit += kDotUnits) {
    std::memset(totals, 0,
                sizeof(float) * point_stride * (winograd ? kDotPoints : 1));
    winograd ? SumUnitGroup<true>(p, unit, totals)
             : SumUnitGroup<false>(p, unit, totals);
    for (int64_t line = 0; line < p.lines; ++line) {
      for (int64_t u = 0; u < std::min(kDotUnits, p.width - unit); ++u) {
        if (!winograd) {
          StoreTotal(p, line, unit + u, hn::Load(kTag, totals[line][u]));
          continue;
        }
        Vec y[kWinogradOutputs];
        PointsToOutputs<kFiveTaps>(totals[line][u], point_stride, y);
#pragma GCC unroll 4
        for (int i = 0; i < kWinogradOutputs; ++i)
          StoreTotal(p, line * kWinogradOutputs + i, unit + u, y[i]);
      }
    }
  }
  if (p.f.function == Function::kIdentity) return;
  MapInPlace(p.f, p.y, p.y_stride, p.lines * (winograd ? kWinogradOutputs : 1),
             p.width);
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
