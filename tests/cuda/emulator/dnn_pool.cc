#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/base/status.h"
#include "tests/cuda/emulator/dnn.h"

namespace reflexd::emulator {
namespace {

using cuda::PoolProblem;

const char* PoolFault(const PoolProblem& p) {
  const Image x(p.x);
  const Image y(p.y);
  if (x.Fault() != nullptr) return x.Fault();
  if (y.Fault() != nullptr) return y.Fault();
  if (x.n != y.n || x.c != y.c) return "the images or channels do not agree";
  if (p.backward && p.mode == PoolProblem::Mode::kMax) {
    return "the gradient of a maximum needs the forward tensors";
  }
  for (const int i : {0, 1}) {  // As cudnnGetPooling2dForwardOutputDim.
    if (p.stride[i] < 1 || p.padding[i] < 0 || p.padding[i] >= p.window[i]) {
      return "a setting is out of range";
    }
    const int room = p.x.dims[2 + i] + 2 * p.padding[i] - p.window[i];
    if (room < 0 || p.y.dims[2 + i] != 1 + room / p.stride[i]) {
      return "the output's size does not follow from the others";
    }
  }
  return nullptr;
}

// The cells that a window covers along one axis.
struct Covered {
  Covered(const PoolProblem& p, int axis, int64_t position) {
    const int64_t start = position * p.stride[axis] - p.padding[axis];
    first = std::max<int64_t>(start, 0);
    end = std::min<int64_t>(start + p.window[axis], p.x.dims[2 + axis]);
  }

  int64_t first;
  int64_t end;
};

void RunPool(const PoolProblem& p, float* x, float* y) {
  using enum PoolProblem::Mode;
  const Image in(p.x);
  const Image out(p.y);
  if (p.backward) std::fill_n(x, in.extent(), 0.0F);
  for (int64_t at = 0; at < out.extent(); ++at) {
    const int64_t pixel = at / out.c;
    const Covered down(p, 0, pixel / out.w % out.h);
    const Covered across(p, 1, pixel % out.w);
    const auto cells = static_cast<float>(
        p.mode == kAverageIncludingPadding
            ? int64_t{p.window[0]} * p.window[1]
            : (down.end - down.first) * (across.end - across.first));
    float sum = 0;
    float largest = -FLT_MAX;  // Nothing promises -inf.
    for (int64_t i = down.first; i < down.end; ++i) {
      for (int64_t j = across.first; j < across.end; ++j) {
        float& cell = x[in.At(pixel / out.w / out.h, i, j) + at % out.c];
        if (p.backward) cell += y[at] / cells;
        sum += cell;
        if (cell > largest || std::isnan(cell)) largest = cell;
      }
    }
    if (!p.backward) y[at] = p.mode == kMax ? largest : sum / cells;
  }
}

}  // namespace

absl::Status EmulatedDnn::Pool(const PoolProblem& problem, float* x, float* y) {
  const char* call =
      problem.backward ? "cudnnPoolingBackward" : "cudnnPoolingForward";
  RETURN_IF_ERROR(Admit(call, problem.x.dims[0], PoolFault(problem)));
  Job job{problem,
          &Counters::pools_run,
          {Reads(x, Image(problem.x).extent()),
           Reads(y, Image(problem.y).extent())}};
  job.uses[problem.backward ? 0 : 1].written = true;
  return Submit(call, job, [=] {
    RunPool(problem, FloatsOnHost(x), FloatsOnHost(y));
    return absl::OkStatus();
  });
}

}  // namespace reflexd::emulator
