// The optimizer's update, as WeightUpdate::Apply defines it.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_UPDATE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_UPDATE_INL_H_
#undef REFLEXD_CPU_UPDATE_INL_H_
#else
#define REFLEXD_CPU_UPDATE_INL_H_
#endif

#include <limits>

#include "core/cpu/kernels.h"
#include "core/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// The moments of a weight without gradients, as behind a dead ReLU, would decay
// to a subnormal number and stay there. Many processors are slow with those.
HWY_INLINE Vec NormalOrZero(Vec x) {
  return hn::IfThenZeroElse(
      hn::Abs(x) < Splat(std::numeric_limits<float>::min()), x);
}

inline void UpdateWeights(const WeightUpdate u, int64_t first, int64_t end) {
  for (int64_t i = first; i < end; i += kLanes) {
    const Vec weight = hn::LoadU(kTag, u.weights + i) * Splat(u.kept);
    const Vec gradient =
        hn::MulAdd(weight, Splat(u.decay),
                   hn::LoadU(kTag, u.gradients + i) * Splat(u.scale));
    Vec step = gradient;
    if (u.means != nullptr) {
      step = hn::MulAdd(hn::LoadU(kTag, u.means + i), Splat(u.mean_decay),
                        gradient * Splat(u.mean_gain));
      hn::StoreU(NormalOrZero(step), kTag, u.means + i);
    }
    if (u.squares != nullptr) {
      const Vec square =
          hn::MulAdd(hn::LoadU(kTag, u.squares + i), Splat(u.square_decay),
                     gradient * (gradient * Splat(u.square_gain)));
      hn::StoreU(NormalOrZero(square), kTag, u.squares + i);
      step = step / hn::MulAdd(hn::Sqrt(square), Splat(u.correction),
                               Splat(u.epsilon));
    }
    hn::StoreU(hn::MulAdd(step, Splat(u.rate), weight), kTag, u.weights + i);
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
