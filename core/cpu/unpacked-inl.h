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

#include "core/cpu/matmul-inl.h"
#include "core/cpu/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr int64_t kDotLines = UnpackedProduct::kLineGroup;
constexpr int64_t kDotUnits = UnpackedProduct::kUnitGroup;
constexpr int64_t kSlice = UnpackedProduct::kSlice;
constexpr int64_t kDotPoints = kFiveTaps.kPoints;
constexpr int64_t kCacheLine = 16;  // In floats.

// How many slices ahead the weights are fetched.
#ifndef AHEAD
#define AHEAD 4
#endif
constexpr int64_t kSlicesAhead = AHEAD;

using LineSums = float[kDotUnits][kLanes];

// Asks for slices of the weights before they are needed, a few at a time, so
// that memory is busy while the products are.
class WeightFetcher {
 public:
  HWY_INLINE WeightFetcher(const UnpackedProduct& p)
      : first_(p.weights), depth_(p.depth), rows_(kDotUnits * p.taps) {
    for (int64_t i = 0; i < kSlicesAhead; ++i) NextSlice();
  }

  HWY_INLINE void Fetch(int64_t rows) {
    for (; rows > 0 && left_ > 0; --rows, --left_, next_ += depth_) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kSlice; i += kCacheLine)
        __builtin_prefetch(next_ + i, 0, LOC);
    }
  }

  HWY_INLINE void NextSlice() {
    if ((k_ += kSlice) >= depth_) {
      k_ = 0;
      first_ += rows_ * depth_;
    }
    next_ = first_ + k_;
    left_ = rows_;
  }

 private:
  const float* first_;
  int64_t depth_;
  int64_t rows_;
  int64_t k_ = 0;
  const float* next_ = nullptr;
  int64_t left_ = 0;
};

HWY_INLINE void AddSlice(const float* x, const float* const (&w)[kDotUnits],
                         int64_t count, LineSums* totals) {
  Sums<kDotLines, kDotUnits> sums;
#pragma GCC unroll 4
  for (int r = 0; r < kDotLines; ++r) {
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u) sums.at[r][u] = hn::Load(kTag, totals[r][u]);
  }
  for (int64_t k = 0; k < count; k += kLanes) {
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
    for (int u = 0; u < kDotUnits; ++u) hn::Store(sums.at[r][u], kTag, totals[r][u]);
  }
}

// A slice of one unit's taps at the points of kFiveTaps. Missing taps are zero.
HWY_INLINE void TapsToPoints(const float* w, int64_t taps, int64_t depth,
                             int64_t count, float (*points)[kSlice]) {
  static_assert(kFiveTaps.p == std::array{1.0, 2.0, 0.5});
  HWY_ALIGN static constexpr float kZeros[kSlice] = {};
  const float* fourth = taps > 3 ? w + 3 * depth : kZeros;
  const float* fifth = taps > 4 ? w + 4 * depth : kZeros;
  for (int64_t k = 0; k < count; k += kLanes) {
    const Vec w0 = hn::LoadU(kTag, w + k);
    const Vec w1 = hn::LoadU(kTag, w + depth + k);
    const Vec w2 = hn::LoadU(kTag, w + 2 * depth + k);
    const Vec w3 = hn::LoadU(kTag, fourth + k);
    const Vec w4 = hn::LoadU(kTag, fifth + k);
    hn::Store(w0, kTag, points[0] + k);
    hn::Store(w0 + w2 + w4 + (w1 + w3), kTag, points[1] + k);
    hn::Store(w0 + w2 + w4 - (w1 + w3), kTag, points[2] + k);
#pragma GCC unroll 2
    for (int64_t pair = 1; pair < 3; ++pair) {
      const Vec p = Splat(pair == 1 ? 2 : 0.5F);
      const Vec square = Splat(pair == 1 ? 4 : 0.25F);
      const Vec even = hn::MulAdd(hn::MulAdd(w4, square, w2), square, w0);
      const Vec odd = hn::MulAdd(w3, square, w1);
      hn::Store(hn::MulAdd(p, odd, even), kTag, points[2 * pair + 1] + k);
      hn::Store(hn::NegMulAdd(p, odd, even), kTag, points[2 * pair + 2] + k);
    }
    hn::Store(w4, kTag, points[7] + k);
  }
}

// `totals` is [points, lines]. The last group repeats its last unit.
template <bool kWinograd>
HWY_NOINLINE void SumUnitGroup(const UnpackedProduct& product, int64_t unit,
                               WeightFetcher& ahead, LineSums* totals) {
  const UnpackedProduct p = product;  // Copies that the stores cannot alias.
  WeightFetcher fetcher = ahead;
  constexpr int64_t kPoints = kWinograd ? kDotPoints : 1;
  const int64_t groups = p.padded_lines() / kDotLines;
  const int64_t pace = (kDotUnits * p.taps - 1) / (kPoints * groups) + 1;
  const float* x = p.x;
  for (int64_t k = 0; k < p.depth; k += kSlice) {
    const int64_t count = std::min(kSlice, p.depth - k);
    alignas(64) float points[kDotUnits][kPoints][kSlice];
    const float* w[kDotUnits];
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u)
      w[u] = p.weights + std::min(unit + u, p.width - 1) * p.taps * p.depth + k;
    if constexpr (kWinograd) {
      for (int u = 0; u < kDotUnits; ++u) TapsToPoints(w[u], p.taps, p.depth, count, points[u]);
    }
    LineSums* sums = totals;
    for (int64_t point = 0; point < kPoints; ++point) {
      if constexpr (kWinograd) {
#pragma GCC unroll 4
        for (int u = 0; u < kDotUnits; ++u) w[u] = points[u][point];
      }
      for (int64_t group = 0; group < groups; ++group) {
        fetcher.Fetch(pace);
        AddSlice(x, w, count, sums);
        x += kDotLines * kSlice;
        sums += kDotLines;
      }
    }
    fetcher.NextSlice();
  }
  ahead = fetcher;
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
  WeightFetcher fetcher(p);
  alignas(64) LineSums totals[kDotPoints * UnpackedProduct::kMaxLines];
  for (int64_t unit = 0; unit < p.width; unit += kDotUnits) {
    std::memset(totals, 0, sizeof(float) * point_stride * (winograd ? kDotPoints : 1));
    winograd ? SumUnitGroup<true>(p, unit, fetcher, totals)
             : SumUnitGroup<false>(p, unit, fetcher, totals);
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
  MapInPlace(p.f, p.y, p.y_stride, p.lines * (winograd ? kWinogradOutputs : 1), p.width);
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
