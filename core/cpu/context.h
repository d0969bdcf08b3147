#pragma once

#include <algorithm>
#include <cstdint>

#include "core/base/parallel_for.h"
#include "core/cpu/kernels.h"

namespace reflexd::cpu {

constexpr int64_t PiecesOf(int64_t count, int64_t piece) {
  return (count + piece - 1) / piece;
}

constexpr int64_t RoundUp(int64_t count, int64_t unit) {
  return PiecesOf(count, unit) * unit;
}

// An element that is moved or mapped costs about this many multiply-adds.
inline constexpr int64_t kWorkPerElement = 16;

// What an operation runs with.
struct Context {
  const Kernels& kernels;
  ParallelFor& parallel_for;
  // Less than this many multiply-adds are not worth a second thread.
  int64_t shared_work;

  // The number of threads that `work` multiply-adds should be cut up for.
  int64_t ThreadsFor(int64_t work) const {
    return work < shared_work ? 1 : parallel_for.threads();
  }

  // Calls run(first, end) for ranges that cover `count` items of `work_each`.
  template <typename Run>
  void Split(int64_t count, int64_t work_each, Run run) const {
    const int64_t threads = ThreadsFor(count * work_each);
    if (threads == 1) return run(int64_t{0}, count);
    // Several for each thread, as one may be late or interrupted.
    const int64_t pieces = std::min(count, 16 * threads);
    parallel_for.Run(pieces, [&](int64_t piece) {
      run(count * piece / pieces, count * (piece + 1) / pieces);
    });
  }
};

}  // namespace reflexd::cpu
