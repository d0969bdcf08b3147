// A recurrent cell's gates apart from its products, forward and backward.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_GATES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_GATES_INL_H_
#undef REFLEXD_CPU_GATES_INL_H_
#else
#define REFLEXD_CPU_GATES_INL_H_
#endif

#include "core/cpu/recurrent-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// Like GateSums, but for products that hold one gate after another.
struct PlainSums {
  const float* from_input;
  const float* from_hidden;
  int64_t at;
  int64_t count;
  int64_t gate_stride;

  HWY_INLINE PlainSums(const ops::Gates& op, const ops::Invocation& call,
                       int64_t row, int64_t unit)
      : from_input(call.inputs[0].row(row) + unit),
        from_hidden(call.inputs[1].row(row) + unit),
        at(row * op.hidden + unit),
        count(op.hidden - unit),
        gate_stride(op.hidden) {}

  HWY_INLINE Vec input(int gate) const {
    return LoadUpTo(from_input + gate * gate_stride, count);
  }
  HWY_INLINE Vec hidden(int gate) const {
    return LoadUpTo(from_hidden + gate * gate_stride, count);
  }
  HWY_INLINE Vec both(int gate) const { return input(gate) + hidden(gate); }

  // These two take a buffer [rows, hidden].
  HWY_INLINE Vec Load(const ops::Argument& x) const {
    return LoadUpTo(x.data + at, count);
  }
  HWY_INLINE void Store(Vec v, const ops::Argument& y) const {
    StoreUpTo(v, y.data + at, count);
  }
  HWY_INLINE void StoreGate(Vec v, float* sums, int gate) const {
    StoreUpTo(v, sums + gate * gate_stride, count);
  }
};

// A gate's value, and its slope there.
struct Gate {
  Vec value;
  Vec slope;
};

template <bool kFast>
HWY_INLINE Gate TanhGate(Vec x) {
  if constexpr (kFast) {
    const Vec square = hn::Min(x * x, Splat(9));
    const Vec root =
        (square - Splat(9)) / hn::MulAdd(square, Splat(3), Splat(9));
    return {FastTanh(x), root * root};
  }
  const Vec y = Tanh(x);
  return {y, hn::NegMulAdd(y, y, Splat(1))};
}

template <bool kFast>
HWY_INLINE Gate SigmoidGate(Vec x) {
  if constexpr (kFast) {
    return {FastSigmoid(x),
            TanhGate<true>(x * Splat(0.5F)).slope * Splat(0.25F)};
  }
  const Vec y = Sigmoid(x);
  return {y, y * (Splat(1) - y)};
}

template <bool kFast>
HWY_INLINE void GruBackward(const ops::Invocation& call, const PlainSums& sums,
                            int64_t row, int64_t unit) {
  const Gate r = SigmoidGate<kFast>(sums.both(0));
  const Gate z = SigmoidGate<kFast>(sums.both(1));
  const Gate n =
      TanhGate<kFast>(hn::MulAdd(r.value, sums.hidden(2), sums.input(2)));
  const Vec dh = sums.Load(call.inputs[3]);
  const Vec dn = dh * (Splat(1) - z.value) * n.slope;
  const Vec dr = dn * sums.hidden(2) * r.slope;
  const Vec dz = dh * (sums.Load(call.inputs[2]) - n.value) * z.slope;
  for (const int side : {0, 2}) {
    float* sum = call.outputs[side].row(row) + unit;
    sums.StoreGate(dr, sum, 0);
    sums.StoreGate(dz, sum, 1);
    sums.StoreGate(side == 0 ? dn : dn * r.value, sum, 2);
  }
  sums.Store(dh * z.value, call.outputs[1]);
}

HWY_INLINE void LstmBackward(const ops::Invocation& call, const PlainSums& sums,
                             int64_t row, int64_t unit) {
  const Gate i = SigmoidGate<false>(sums.both(0));
  const Gate f = SigmoidGate<false>(sums.both(1));
  const Gate g = TanhGate<false>(sums.both(2));
  const Gate o = SigmoidGate<false>(sums.both(3));
  const Vec previous = sums.Load(call.inputs[2]);
  const Gate squashed =
      TanhGate<false>(hn::MulAdd(f.value, previous, i.value * g.value));
  const Vec dh = sums.Load(call.inputs[3]);
  const Vec dc =
      hn::MulAdd(dh * o.value, squashed.slope, sums.Load(call.inputs[4]));
  float* da = call.outputs[0].row(row) + unit;
  sums.StoreGate(dc * g.value * i.slope, da, 0);
  sums.StoreGate(dc * previous * f.slope, da, 1);
  sums.StoreGate(dc * i.value * g.slope, da, 2);
  sums.StoreGate(dh * squashed.value * o.slope, da, 3);
  sums.Store(dc * f.value, call.outputs[1]);
}

inline void Gates(const ops::Gates& op, const ops::Invocation& call) {
  using enum ops::Gates::Kind;
  const float* previous = call.inputs[2].data;
  float* next_h = call.outputs[0].data;
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t unit = 0; unit < op.hidden; unit += kLanes) {
      const PlainSums sums(op, call, row, unit);
      if (op.kind == kGru) {
        GruUpdate<false>{previous, next_h}(sums);
      } else if (op.kind == kFastGru) {
        GruUpdate<true>{previous, next_h}(sums);
      } else {
        LstmUpdate{previous, next_h, call.outputs[1].data}(sums);
      }
    }
  }
}

inline void GatesGradient(const ops::Gates& op, const ops::Invocation& call) {
  using enum ops::Gates::Kind;
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t unit = 0; unit < op.hidden; unit += kLanes) {
      const PlainSums sums(op, call, row, unit);
      if (op.kind == kGru) {
        GruBackward<false>(call, sums, row, unit);
      } else if (op.kind == kFastGru) {
        GruBackward<true>(call, sums, row, unit);
      } else {
        LstmBackward(call, sums, row, unit);
      }
    }
  }
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
