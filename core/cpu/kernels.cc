// Compiles the kernels once for each instruction set.

#include "core/cpu/kernels.h"

// Keep AVX-512, AVX2, SSE4, NEON and the portable fallback. The variants in
// between add nothing for floats, and SVE's vectors cannot be kept in arrays.
// The bit after NEON's is NEON without AES, which Highway 1.0.3 has no name
// for.
#define HWY_DISABLED_TARGETS                                                  \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_NEON << 1 | HWY_EMU128 | \
     HWY_SCALAR))

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

#include "core/cpu/copies-inl.h"
#include "core/cpu/gates-inl.h"
#include "core/cpu/layer_norm-inl.h"
#include "core/cpu/panel-inl.h"
#include "core/cpu/reductions-inl.h"
#include "core/cpu/unpacked-inl.h"
#include "core/cpu/update-inl.h"
#include "core/cpu/windows-inl.h"

namespace reflexd::cpu::HWY_NAMESPACE {

const Kernels* Table() {
  static const Kernels kKernels = {
      .name = HWY_TARGET == HWY_AVX3 ? "AVX512" : hwy::TargetName(HWY_TARGET),
      .lanes = kLanes,
      .panel_width = kPanelStrips * kLanes,
      .dense = Dense,
      .gru = Gru,
      .lstm = Lstm,
      .gates = Gates,
      .gates_gradient = GatesGradient,
      .multiply_panel = MultiplyPanel,
      .multiply_unpacked = MultiplyUnpacked,
      .stretch_to_points = StretchToPoints,
      .square_to_points = SquareToPoints,
      .points_to_square = PointsToSquare,
      .dot_lines = DotLines,
      .depthwise = Depthwise,
      .pool = Pool,
      .map = Map,
      .add_scaled = AddScaled,
      .transpose = Transpose,
      .add_lines = AddLines,
      .extreme_of_lines = ExtremeOfLines,
      .softmax = Softmax,
      .layer_norm = LayerNorm,
      .layer_norm_gradient = LayerNormGradient,
      .add_centered_products = AddCenteredProducts,
      .rescale = Rescale,
      .update_weights = UpdateWeights,
      .gather = Gather,
      .scatter = Scatter,
      .emit = Emit,
  };
  return &kKernels;
}

}  // namespace reflexd::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace reflexd::cpu {

const std::vector<const Kernels*>& SupportedKernels() {
  static const auto* const kSupported = [] {
    // A table is null where its instruction set was not compiled.
    const struct {
      int64_t targets;
      const Kernels* (*table)();
    } candidates[] = {{HWY_AVX3, HWY_CHOOSE_AVX3(Table)},
                      {HWY_AVX2, HWY_CHOOSE_AVX2(Table)},
                      {HWY_SSE4, HWY_CHOOSE_SSE4(Table)},
                      {HWY_NEON, HWY_CHOOSE_NEON(Table)}};
    auto* supported = new std::vector<const Kernels*>;
    for (const auto& [targets, table] : candidates) {
      if (table != nullptr && targets != HWY_STATIC_TARGET &&
          (hwy::SupportedTargets() & targets) != 0) {
        supported->push_back(table());
      }
    }
    supported->push_back(HWY_STATIC_DISPATCH(Table)());
    return supported;
  }();
  return *kSupported;
}

}  // namespace reflexd::cpu
#endif
