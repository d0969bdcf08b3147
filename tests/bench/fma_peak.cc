// Compiled with -ffp-contract=fast.

#include "tests/bench/fma_peak.h"

namespace reflexd {
namespace {

// More than a processor's units times their latency.
constexpr int kChains = 12;
constexpr int kTurns = 10'000;

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

volatile float unknown = 0.5F;

template <typename Vector>
[[gnu::always_inline]] inline void RunChains() {
  const Vector factor = Vector{} + unknown;
  Vector sums[kChains];
#pragma GCC unroll 12
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  Vector total{};
#pragma GCC unroll 12
  for (const Vector& sum : sums) total += sum;
  float any = 0;
  for (unsigned lane = 0; lane < sizeof(total) / sizeof(float); ++lane)
    any += total[lane];
  if (any == 0) unknown = any;
}

struct Loop {
  int lanes;
  void (*run)();
};

#ifdef __x86_64__
[[gnu::target("avx512f")]] void RunAvx512() { RunChains<Floats16>(); }
[[gnu::target("avx2,fma")]] void RunAvx2() { RunChains<Floats8>(); }
#endif

Loop Widest() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return {16, RunAvx512};
  if (__builtin_cpu_supports("avx2")) return {8, RunAvx2};
#endif
  return {4, [] { RunChains<Floats4>(); }};
}

}  // namespace

int64_t FmaPeak::MultiplyAddsPerStep() {
  return int64_t{kTurns} * kChains * Widest().lanes;
}

void FmaPeak::Step() { Widest().run(); }

}  // namespace reflexd
