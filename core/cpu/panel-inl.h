// The product behind convolutions, attention and gradients: up to six lines by
// one panel, in registers.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_PANEL_INL_H_
#undef REFLEXD_CPU_PANEL_INL_H_
#else
#define REFLEXD_CPU_PANEL_INL_H_
#endif

#include <hwy/cache_control.h>

#include "core/cpu/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr int kPanelLines = 6;
constexpr int kPanelStrips = kAccumulators / kPanelLines;
static_assert(kPanelStrips * kLanes <= kMaxPanelWidth);

constexpr int kPanelUnroll = 4;

template <int kLines, int kStrips>
HWY_INLINE void AddProducts(const float* const (&x)[kLines], int64_t k,
                            const float* w, Sums<kLines, kStrips>& sums) {
  Vec weights[kStrips];
#pragma GCC unroll 8
  for (int s = 0; s < kStrips; ++s) weights[s] = hn::Load(kTag, w + s * kLanes);
#pragma GCC unroll 8
  for (int r = 0; r < kLines; ++r) {
    const Vec input = Splat(x[r][k]);
#pragma GCC unroll 8
    for (int s = 0; s < kStrips; ++s)
      sums.at[r][s] = hn::MulAdd(input, weights[s], sums.at[r][s]);
  }
}

// Meanwhile it fetches from `ahead` on, `pace` bytes for each input.
template <int kLines, int kStrips>
HWY_NOINLINE void PanelTile(const PanelProduct& p, int64_t first,
                            const char* ahead, int64_t pace) {
  Sums<kLines, kStrips> sums;
#pragma GCC unroll 8
  for (int s = 0; s < kStrips; ++s) {
    const Vec bias =
        p.bias == nullptr
            ? Splat(0)
            : LoadUpTo(p.bias + s * kLanes,
                       s + 1 < kStrips ? kLanes : p.width - s * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kLines; ++r) sums.at[r][s] = bias;
  }

  const float* x[kLines];
#pragma GCC unroll 8
  for (int r = 0; r < kLines; ++r) x[r] = p.lines[first + r];
  const float* w = p.panel;
  for (const int64_t segment : p.segments) {
    const int64_t end = segment + p.segment_length;
    int64_t k = segment;
    for (; k + kPanelUnroll <= end;
         k += kPanelUnroll, w += kPanelUnroll * kStrips * kLanes) {
      hwy::Prefetch(ahead);
      ahead += kPanelUnroll * pace;
#pragma GCC unroll 4
      for (int i = 0; i < kPanelUnroll; ++i)
        AddProducts(x, k + i, w + i * kStrips * kLanes, sums);
    }
    for (; k < end; ++k, w += kStrips * kLanes) AddProducts(x, k, w, sums);
  }

  // Copies that the stores cannot alias.
  const bool relu = p.f.function == Function::kRelu;
  const float* addend = p.addend;
  float* y = p.y;
  const int64_t stride = p.y_stride;
  const int64_t last = p.width - (kStrips - 1) * kLanes;
#pragma GCC unroll 8
  for (int r = 0; r < kLines; ++r) {
#pragma GCC unroll 8
    for (int s = 0; s < kStrips; ++s) {
      const int64_t at = (first + r) * stride + s * kLanes;
      const int64_t count = s + 1 < kStrips ? kLanes : last;
      Vec sum = sums.at[r][s];
      if (addend != nullptr) sum = sum + LoadUpTo(addend + at, count);
      StoreUpTo(relu ? Relu(sum) : sum, y + at, count);
    }
  }
}

template <int kStrips = kPanelStrips>
HWY_INLINE void PanelTiles(const PanelProduct& p) {
  if constexpr (kStrips > 1) {
    if (p.width <= (kStrips - 1) * kLanes) return PanelTiles<kStrips - 1>(p);
  }
  constexpr int64_t kInputBytes = kStrips * kLanes * sizeof(float);
  const int64_t depth = std::ssize(p.segments) * p.segment_length;
  const auto* ahead = reinterpret_cast<const char*>(p.panel);
  int64_t pace = 0;
  if (p.prefetch_next) {
    ahead += depth * kInputBytes;
    pace = kInputBytes / ((p.line_count + kPanelLines - 1) / kPanelLines);
  }
  for (int64_t line = 0; line < p.line_count; ahead += depth * pace) {
    // A tile of few lines waits for its sums, so fives use up what sixes would
    // leave over.
    const int64_t left = p.line_count - line;
    if (left % 6 == 0 || left >= 30) {
      PanelTile<6, kStrips>(p, line, ahead, pace);
      line += 6;
    } else if (left >= 5 && left != 8) {
      PanelTile<5, kStrips>(p, line, ahead, pace);
      line += 5;
    } else if (left >= 4) {
      PanelTile<4, kStrips>(p, line, ahead, pace);
      line += 4;
    } else if (left >= 2) {
      PanelTile<2, kStrips>(p, line, ahead, pace);
      line += 2;
    } else {
      PanelTile<1, kStrips>(p, line++, ahead, pace);
    }
  }
}

inline void MultiplyPanel(const PanelProduct& p) {
  PanelTiles(p);
  if (!AppliedInRegisters(p.f)) {
    MapInPlace(p.f, p.y, p.y_stride, p.line_count, p.width);
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
