// The product of a few lines with large weights, which are read where they lie.
// Vectors run along the depth. Memory bounds its speed, so packing gains
// nothing.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_UNPACKED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_UNPACKED_INL_H_
#undef REFLEXD_CPU_UNPACKED_INL_H_
#else
#define REFLEXD_CPU_UNPACKED_INL_H_
#endif

#include "core/cpu/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

constexpr int kDotLines = 4;
constexpr int kDotUnits = 3;
constexpr int64_t kFloatBytes = sizeof(float);

// Meanwhile it fetches from `ahead` on, `pace` bytes of each of three units for
// each vector of inputs. Memory serves three streams faster than one. A tile at
// an edge repeats its last line or unit.
HWY_NOINLINE void DotTile(const PanelProduct& p, int64_t line, int64_t unit,
                          const char* ahead, int64_t pace) {
  const int64_t depth = std::ssize(p.segments) * p.segment_length;
  Sums<kDotLines, kDotUnits> sums;
#pragma GCC unroll 4
  for (int r = 0; r < kDotLines; ++r) {
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u) sums.at[r][u] = Splat(0);
  }
  const int64_t length = p.segment_length;
  const int64_t apart = pace == 0 ? 0 : depth * kFloatBytes;
  const float* first_weights = p.panel;
  for (const int64_t segment : p.segments) {
    const float* x[kDotLines];
    const float* w[kDotUnits];
#pragma GCC unroll 4
    for (int r = 0; r < kDotLines; ++r)
      x[r] = p.lines[std::min(line + r, p.line_count - 1)] + segment;
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u)
      w[u] = first_weights + std::min(unit + u, p.width - 1) * depth;
    first_weights += length;
    for (int64_t k = 0; k < length; k += kLanes, ahead += pace) {
#pragma GCC unroll 4
      for (int u = 0; u < kDotUnits; ++u)
        __builtin_prefetch(ahead + u * apart, 0, 2);
      Vec weights[kDotUnits];
#pragma GCC unroll 4
      for (int u = 0; u < kDotUnits; ++u)
        weights[u] = hn::LoadU(kTag, w[u] + k);
#pragma GCC unroll 4
      for (int r = 0; r < kDotLines; ++r) {
        const Vec input = hn::LoadU(kTag, x[r] + k);
#pragma GCC unroll 4
        for (int u = 0; u < kDotUnits; ++u)
          sums.at[r][u] = hn::MulAdd(input, weights[u], sums.at[r][u]);
      }
    }
  }

  float totals[kDotLines][kDotUnits];
#pragma GCC unroll 4
  for (int r = 0; r < kDotLines; ++r) {
#pragma GCC unroll 4
    for (int u = 0; u < kDotUnits; ++u)
      totals[r][u] = hn::GetLane(hn::SumOfLanes(kTag, sums.at[r][u]));
  }
  for (int r = 0; r < kDotLines && line + r < p.line_count; ++r) {
    for (int u = 0; u < kDotUnits && unit + u < p.width; ++u) {
      const int64_t at = (line + r) * p.y_stride + unit + u;
      float sum = totals[r][u];
      if (p.bias != nullptr) sum += p.bias[unit + u];
      if (p.addend != nullptr) sum += p.addend[at];
      p.y[at] = sum;
    }
  }
}

inline void MultiplyUnpacked(const PanelProduct& p) {
  const int64_t depth = std::ssize(p.segments) * p.segment_length;
  const int64_t tiles = (p.line_count + kDotLines - 1) / kDotLines;
  for (int64_t unit = 0; unit < p.width; unit += kDotUnits) {
    // The tiles of these units take turns to fetch the next units' weights.
    const bool more = p.prefetch_next || unit + 2 * kDotUnits <= p.width;
    const int64_t pace = more ? kLanes * kFloatBytes / tiles : 0;
    const auto* ahead = reinterpret_cast<const char*>(
        p.panel + (more ? unit + kDotUnits : unit) * depth);
    for (int64_t line = 0; line < p.line_count; line += kDotLines) {
      DotTile(p, line, unit, ahead, pace);
      ahead += depth / kLanes * pace;
    }
  }
  if (p.f.function != Function::kIdentity)
    MapInPlace(p.f, p.y, p.y_stride, p.line_count, p.width);
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
