// The transforms of winograd.h, with a channel or a filter in each lane.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_WINOGRAD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_WINOGRAD_INL_H_
#undef REFLEXD_CPU_WINOGRAD_INL_H_
#else
#define REFLEXD_CPU_WINOGRAD_INL_H_
#endif

#include "core/cpu/elementwise-inl.h"
#include "core/cpu/winograd.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// A scheme's numbers, worked out while compiling.
template <const auto& kScheme>
struct WinogradTable {
  static constexpr int kPairs = kScheme.kPairs;

  constexpr WinogradTable() {
    for (int pair = -1; pair < kPairs; ++pair) {
      for (int i = 0; i < kPairs; ++i)
        coefficient[pair + 1][i] =
            static_cast<float>(kScheme.Coefficient(pair, i));
      for (int i = 0; i < kWinogradOutputs && pair >= 0; ++i) {
        power[pair][i] = static_cast<float>(kScheme.Power(pair, i));
        share[pair][i] = static_cast<float>(kScheme.Share(pair, i));
      }
    }
  }

  float coefficient[kPairs + 1][kPairs] = {};
  float power[kPairs][kWinogradOutputs] = {};
  float share[kPairs][kWinogradOutputs] = {};
};

// cells[2 * degree] + the sum of coefficients[i] * cells[2 * i] below it
HWY_INLINE Vec EverySecond(const Vec* cells, const float* coefficients,
                           int degree) {
  Vec sum = cells[degree + degree];
#pragma GCC unroll 4
  for (int i = 0; i < degree; ++i)
    sum = hn::MulAdd(Splat(coefficients[i]), cells[i + i], sum);
  return sum;
}

template <const auto& kScheme>
HWY_INLINE void CellsToPoints(const Vec* cells, float* points, int64_t stride) {
  static constexpr WinogradTable<kScheme> kTable;
  constexpr int kPairs = kScheme.kPairs;
  hn::Store(EverySecond(cells, kTable.coefficient[0], kPairs), kTag, points);
#pragma GCC unroll 4
  for (int pair = 0; pair < kPairs; ++pair) {
    const float* coefficients = kTable.coefficient[pair + 1];
    const Vec even = EverySecond(cells + 2, coefficients, kPairs - 1);
    const Vec odd = EverySecond(cells + 1, coefficients, kPairs - 1);
    const Vec p = Splat(kTable.power[pair][1]);
    hn::Store(hn::MulAdd(p, odd, even), kTag, points += stride);
    hn::Store(hn::NegMulAdd(p, odd, even), kTag, points += stride);
  }
  hn::Store(EverySecond(cells + 1, kTable.coefficient[0], kPairs), kTag,
            points + stride);
}

template <const auto& kScheme>
HWY_INLINE void PointsToOutputs(const float* points, int64_t stride,
                                Vec (&y)[kWinogradOutputs]) {
  static constexpr WinogradTable<kScheme> kTable;
  y[0] = hn::Load(kTag, points) * Splat(1 / kTable.coefficient[0][0]);
  y[1] = y[2] = Splat(0);
  y[3] = hn::Load(kTag, points + (kScheme.kPoints - 1) * stride);
#pragma GCC unroll 4
  for (int pair = 0; pair < kScheme.kPairs; ++pair) {
    const Vec plus = hn::Load(kTag, points += stride);
    const Vec minus = hn::Load(kTag, points += stride);
#pragma GCC unroll 4
    for (int i = 0; i < kWinogradOutputs; ++i) {
      y[i] = hn::MulAdd(Splat(kTable.share[pair][i]),
                        i % 2 == 0 ? plus + minus : plus - minus, y[i]);
    }
  }
}

inline void StretchToPoints(const WinogradCells& stretch) {
  const auto [cells, channels, points, stride] = stretch;
  for (int64_t c = 0; c < channels; c += kLanes) {
    Vec x[kFiveTaps.kPoints];
#pragma GCC unroll 8
    for (int i = 0; i < kFiveTaps.kPoints; ++i)
      x[i] = hn::LoadU(kTag, cells[i] + c);
    CellsToPoints<kFiveTaps>(x, points + c, stride);
  }
}

constexpr int64_t kSide = kThreeTaps.kPoints;

inline void SquareToPoints(const WinogradCells& square) {
  const auto [cells, channels, points, stride] = square;
  for (int64_t c = 0; c < channels; c += kLanes) {
    HWY_ALIGN float half[kSide][kSide][kLanes];
    Vec x[kSide];
    for (int64_t v = 0; v < kSide; ++v) {
#pragma GCC unroll 8
      for (int64_t u = 0; u < kSide; ++u)
        x[u] = hn::LoadU(kTag, cells[u * kSide + v] + c);
      CellsToPoints<kThreeTaps>(x, half[0][v], kSide * kLanes);
    }
    for (int64_t u = 0; u < kSide; ++u) {
#pragma GCC unroll 8
      for (int64_t v = 0; v < kSide; ++v) x[v] = hn::Load(kTag, half[u][v]);
      CellsToPoints<kThreeTaps>(x, points + u * kSide * stride + c, stride);
    }
  }
}

inline void PointsToSquare(const WinogradSums& sums) {
  const WinogradSums s = sums;  // A copy that the stores cannot alias.
  const bool relu = s.f.function == Function::kRelu;
  for (int64_t j = 0; j < s.filters; j += kLanes) {
    HWY_ALIGN float half[kWinogradOutputs][kSide][kLanes];
    Vec y[kWinogradOutputs];
    for (int64_t v = 0; v < kSide; ++v) {
      PointsToOutputs<kThreeTaps>(s.points + v * s.stride + j, kSide * s.stride,
                                  y);
#pragma GCC unroll 4
      for (int u = 0; u < kWinogradOutputs; ++u)
        hn::Store(y[u], kTag, half[u][v]);
    }
    const Vec bias = s.bias == nullptr ? Splat(0) : hn::LoadU(kTag, s.bias + j);
    for (int64_t u = 0; u < s.height; ++u) {
      PointsToOutputs<kThreeTaps>(half[u][0], kLanes, y);
#pragma GCC unroll 4
      for (int v = 0; v < kWinogradOutputs; ++v) {
        if (v >= s.width) break;
        const int64_t at = u * s.line_stride + v * s.pixel_stride + j;
        Vec sum = y[v] + bias;
        if (s.addend != nullptr) sum = sum + hn::LoadU(kTag, s.addend + at);
        hn::StoreU(relu ? Relu(sum) : sum, kTag, s.y + at);
      }
    }
  }
  for (int64_t u = 0; u < s.height && !AppliedInRegisters(s.f); ++u) {
    float* y = s.y + u * s.line_stride;
    Map(s.f, {y, s.pixel_stride, s.width, s.filters, {{y, s.pixel_stride}}});
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
