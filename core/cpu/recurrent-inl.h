// The GRU and LSTM cells.
//
// Highway includes this file once for each instruction set.
#if defined(REFLEXD_CPU_RECURRENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef REFLEXD_CPU_RECURRENT_INL_H_
#undef REFLEXD_CPU_RECURRENT_INL_H_
#else
#define REFLEXD_CPU_RECURRENT_INL_H_
#endif

#include <algorithm>

#include "core/cpu/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace reflexd::cpu::HWY_NAMESPACE {

// Strips multiplied at a time: whole groups of three gates or of four, and few
// enough that the gates find their sums in the cache.
constexpr int64_t kChunkStrips = 12;
static_assert(2 * kChunkStrips * kLanes <= kCellScratch);

// One vector of one row's hidden units, with the sums of its gates.
struct GateSums {
  const float* from_input;
  const float* from_hidden;
  int64_t at;     // Its position in a [rows, hidden] buffer.
  int64_t count;  // The units left in the row.

  HWY_INLINE Vec input(int gate) const {
    return hn::LoadU(kTag, from_input + gate * kLanes);
  }
  HWY_INLINE Vec hidden(int gate) const {
    return hn::LoadU(kTag, from_hidden + gate * kLanes);
  }
  HWY_INLINE Vec both(int gate) const { return input(gate) + hidden(gate); }
};

template <bool kFast>
struct GruUpdate {
  static constexpr int kGates = 3;
  const float* h;
  float* next_h;

  template <typename S>
  HWY_INLINE void operator()(const S& sums) const {
    const Vec r = kFast ? FastSigmoid(sums.both(0)) : Sigmoid(sums.both(0));
    const Vec z = kFast ? FastSigmoid(sums.both(1)) : Sigmoid(sums.both(1));
    const Vec candidate = hn::MulAdd(r, sums.hidden(2), sums.input(2));
    const Vec n = kFast ? FastTanh(candidate) : Tanh(candidate);
    StoreUpTo(hn::MulAdd(z, LoadUpTo(h + sums.at, sums.count) - n, n),
              next_h + sums.at, sums.count);
  }
};

struct LstmUpdate {
  static constexpr int kGates = 4;
  const float* c;
  float* next_h;
  float* next_c;

  template <typename S>
  HWY_INLINE void operator()(const S& sums) const {
    const Vec cell =
        hn::MulAdd(Sigmoid(sums.both(1)), LoadUpTo(c + sums.at, sums.count),
                   Sigmoid(sums.both(0)) * Tanh(sums.both(2)));
    StoreUpTo(cell, next_c + sums.at, sums.count);
    StoreUpTo(Sigmoid(sums.both(3)) * Tanh(cell), next_h + sums.at, sums.count);
  }
};

template <typename Update>
void RunCell(const Cell& cell, const float* x, const float* h, int64_t rows,
             float* scratch, const Update update) {
  const int64_t hidden = cell.hidden;
  for (int64_t first = 0; first < cell.input.count; first += kChunkStrips) {
    const int64_t strips = std::min(kChunkStrips, cell.input.count - first);
    const int64_t width = strips * kLanes;
    float* from_input = scratch;
    float* from_hidden = scratch + rows * width;
    Multiply(cell.recurrent, first, width, {}, h, rows, from_hidden, width);
    Multiply(cell.input, first, width, {}, x, rows, from_input, width);
    for (int64_t strip = 0; strip < strips; strip += Update::kGates) {
      const int64_t unit = (first + strip) / Update::kGates * kLanes;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t sum = row * width + strip * kLanes;
        update(GateSums{from_input + sum, from_hidden + sum,
                        row * hidden + unit, hidden - unit});
      }
    }
  }
}

inline void Gru(const Cell& cell, bool fast_tanh, const float* x,
                const float* h, int64_t rows, float* scratch, float* next_h) {
  if (fast_tanh) {
    RunCell(cell, x, h, rows, scratch, GruUpdate<true>{h, next_h});
  } else {
    RunCell(cell, x, h, rows, scratch, GruUpdate<false>{h, next_h});
  }
}

inline void Lstm(const Cell& cell, const float* x, const float* h,
                 const float* c, int64_t rows, float* scratch, float* next_h,
                 float* next_c) {
  RunCell(cell, x, h, rows, scratch, LstmUpdate{c, next_h, next_c});
}

}  // namespace reflexd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
