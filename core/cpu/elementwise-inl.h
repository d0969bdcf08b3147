// The elementwise functions, over tiles.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_ELEMENTWISE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_ELEMENTWISE_INL_H_
#undef REFLEXD_CPU_ELEMENTWISE_INL_H_
#else
#define REFLEXD_CPU_ELEMENTWISE_INL_H_
#endif

#include <array>
#include <utility>

#include "core/cpu/kernels.h"
#include "core/cpu/rare_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

HWY_INLINE Vec OneWhere(hn::Mask<Tag> mask) {
  return hn::IfThenElseZero(mask, Splat(1));
}

template <Function kF>
HWY_INLINE Vec Apply(Vec a, Vec b, Vec c, float alpha) {
  using enum Function;
  // clang-format off
  if constexpr (kF == kIdentity) return a;
  else if constexpr (kF == kSigmoid) return Sigmoid(a);
  else if constexpr (kF == kTanh) return Tanh(a);
  else if constexpr (kF == kRelu) return Relu(a);
  else if constexpr (kF == kLeakyRelu) return hn::IfThenElse(a < Splat(0), a * Splat(alpha), a);
  else if constexpr (kF == kElu) return Elu(a, alpha);
  else if constexpr (kF == kGelu) return Gelu(a);
  else if constexpr (kF == kGeluTanh) return GeluByTanh(a, kGeluTanhScale);
  else if constexpr (kF == kGeluRltools) return GeluByTanh(a, kGeluRltoolsScale);
  else if constexpr (kF == kFastTanh) return FastTanh(a);
  else if constexpr (kF == kSilu) return Gated(a, a);
  else if constexpr (kF == kMish) return Mish(a);
  else if constexpr (kF == kSoftplus) return Softplus(a);
  else if constexpr (kF == kExp) return WholeExp(a);
  else if constexpr (kF == kLog) return Log(a);
  else if constexpr (kF == kSqrt) return hn::Sqrt(a);
  else if constexpr (kF == kAbs) return hn::Abs(a);
  else if constexpr (kF == kErf) return Erf(a);
  else if constexpr (kF == kSin) return Sin(a);
  else if constexpr (kF == kCos) return Cos(a);
  else if constexpr (kF == kAsin) return Asin(a);
  else if constexpr (kF == kAcos) return Acos(a);
  else if constexpr (kF == kAtan) return Atan(a);
  else if constexpr (kF == kFloor) return hn::Floor(a);
  else if constexpr (kF == kTrunc) return hn::Trunc(a);
  else if constexpr (kF == kRound) return RoundToEven(a);
  else if constexpr (kF == kAdd) return a + b;
  else if constexpr (kF == kSubtract) return a - b;
  else if constexpr (kF == kMultiply) return a * b;
  else if constexpr (kF == kDivide) return a / b;
  else if constexpr (kF == kPower) return Power(a, b);
  else if constexpr (kF == kMinimum) return Minimum(a, b);
  else if constexpr (kF == kMaximum) return Maximum(a, b);
  else if constexpr (kF == kFmod) return Fmod(a, b);
  else if constexpr (kF == kLess) return OneWhere(a < b);
  else if constexpr (kF == kLessEqual) return OneWhere(a <= b);
  else if constexpr (kF == kEqual) return OneWhere(a == b);
  else if constexpr (kF == kReluGradient) return hn::IfThenZeroElse(a <= Splat(0), b);
  else if constexpr (kF == kSigmoidGradient) return b * a * (Splat(1) - a);
  else if constexpr (kF == kTanhGradient) return b * hn::NegMulAdd(a, a, Splat(1));
  else if constexpr (kF == kSelect) return hn::IfThenElse(a == Splat(0), c, b);
  else if constexpr (kF == kClamp) return hn::IfThenElse(a < b, b, hn::IfThenElse(a > c, c, a));
  else if constexpr (kF == kStandardize) return (a - b) * c;
  else if constexpr (kF == kMultiplyAdd) return hn::MulAdd(a, b, c);
  // clang-format on
}

HWY_INLINE Vec LoadSource(const MapTile::Source& x, int64_t at, int64_t left) {
  return x.step == 0 ? Splat(*x.data) : LoadUpTo(x.data + at, left);
}

// A source read in whole vectors, with no branch for one that repeats a value.
struct WholeVectors {
  // `room` is for one vector.
  HWY_INLINE WholeVectors(const MapTile::Source& x, float* room)
      : next(x.step == 0 ? room : x.data), stride(x.step == 0 ? 0 : kLanes) {
    hn::Store(Splat(*x.data), kTag, room);
  }
  HWY_INLINE Vec Next() {
    const Vec v = hn::LoadU(kTag, next);
    next += stride;
    return v;
  }

  const float* next;
  int64_t stride;
};

template <Function kF>
HWY_NOINLINE void MapWith(const MapTile& tile, float alpha) {
  constexpr int kArity = ArityOf(kF);
  // Copies that the stores cannot alias.
  const int64_t width = tile.width;
  MapTile::Source a = tile.x[0];
  MapTile::Source b = tile.x[kArity > 1 ? 1 : 0];
  MapTile::Source c = tile.x[kArity - 1];
  for (int64_t line = 0; line < tile.lines; ++line) {
    float* y = tile.y + line * tile.y_stride;
    int64_t i = 0;
    // For these the branches below would cost more than the function.
    if constexpr (kArity > 1) {
      HWY_ALIGN float room[3][kLanes];
      WholeVectors as(a, room[0]);
      WholeVectors bs(b, room[1]);
      WholeVectors cs(c, room[2]);
      for (; i + kLanes <= width; i += kLanes) {
        hn::StoreU(Apply<kF>(as.Next(), bs.Next(), cs.Next(), alpha), kTag,
                   y + i);
      }
    } else if constexpr (kF == Function::kIdentity || kF == Function::kRelu) {
      for (; a.step != 0 && i + kLanes <= width; i += kLanes) {
        const Vec x = hn::LoadU(kTag, a.data + i);
        hn::StoreU(Apply<kF>(x, x, x, alpha), kTag, y + i);
      }
    }
    for (; i < width; i += kLanes) {
      const int64_t left = width - i;
      const Vec first = LoadSource(a, i, left);
      StoreUpTo(Apply<kF>(first, kArity > 1 ? LoadSource(b, i, left) : first,
                          kArity > 2 ? LoadSource(c, i, left) : first, alpha),
                y + i, left);
    }
    a.data += a.line_stride;
    b.data += b.line_stride;
    c.data += c.line_stride;
  }
}

// For the activations that follow most products. Each vector is one long chain
// of operations, so several are written side by side.
template <Function kF>
HWY_NOINLINE void ActivateLine(float* y, int64_t count, float alpha) {
  constexpr int kWays = 4;
  int64_t i = 0;
  for (; i + kWays * kLanes <= count; i += kWays * kLanes) {
    Vec v[kWays];
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way)
      v[way] = hn::LoadU(kTag, y + i + way * kLanes);
#pragma GCC unroll 4
    for (int way = 0; way < kWays; ++way) {
      hn::StoreU(Apply<kF>(v[way], v[way], v[way], alpha), kTag,
                 y + i + way * kLanes);
    }
  }
  if (i < count) MapWith<kF>({y + i, 0, 1, count - i, {{y + i}}}, alpha);
}

template <typename Numbers>
struct MapTable;
template <int... kNumbers>
struct MapTable<std::integer_sequence<int, kNumbers...>> {
  static constexpr void (*kEntries[])(const MapTile&, float) = {
      MapWith<static_cast<Function>(kNumbers)>...};
};

inline void Map(Nonlinearity f, const MapTile& tile) {
  using Table = MapTable<std::make_integer_sequence<int, kFunctionCount>>;
  Table::kEntries[static_cast<int>(f.function)](tile, f.alpha);
}

// Whether a product applies f before it stores its sums.
HWY_INLINE bool AppliedInRegisters(Nonlinearity f) {
  return f.function == Function::kRelu || f.function == Function::kIdentity;
}

HWY_INLINE void MapInPlace(Nonlinearity f, float* y, int64_t stride,
                           int64_t lines, int64_t width) {
  if (stride == width) width *= std::exchange(lines, 1);
  if (lines == 1 && f.function == Function::kElu)
    return ActivateLine<Function::kElu>(y, width, f.alpha);
  if (lines == 1 && f.function == Function::kSilu)
    return ActivateLine<Function::kSilu>(y, width, f.alpha);
  Map(f, {y, stride, lines, width, {{y, stride}}});
}

inline void AddScaled(const float* x, float scale, int64_t count, float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t left = count - i;
    StoreUpTo(
        hn::MulAdd(LoadUpTo(x + i, left), Splat(scale), LoadUpTo(y + i, left)),
        y + i, left);
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
