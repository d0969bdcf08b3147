#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/base/status.h"
#include "tests/cuda/emulator/dnn.h"

namespace reflexd::emulator {
namespace {

using cuda::ConvolutionProblem;
using Pass = ConvolutionProblem::Pass;

// In the order in which they are offered. All but the last are traps, and the
// first two show it in their results.
enum Algorithm { kWinograd, kAtomics, kGreedy, kImplicitGemm };

const char* NameOf(Pass pass) {
  return pass == Pass::kForward        ? "cudnnConvolutionForward"
         : pass == Pass::kBackwardData ? "cudnnConvolutionBackwardData"
                                       : "cudnnConvolutionBackwardFilter";
}

const char* ConvolutionFault(const ConvolutionProblem& p) {
  const Image x(p.x);
  const Image y(p.y);
  if (x.Fault() != nullptr) return x.Fault();
  if (y.Fault() != nullptr) return y.Fault();
  if (p.groups < 1 || std::ranges::min(p.filter) < 1 ||
      std::ranges::min(p.stride) < 1 || std::ranges::min(p.dilation) < 1 ||
      std::ranges::min(p.padding) < 0) {
    return "a setting is out of range";
  }
  if (x.n != y.n || x.c != int64_t{p.filter[1]} * p.groups ||
      y.c != p.filter[0] || y.c % p.groups != 0) {
    return "the images, channels or groups do not agree";
  }
  for (const int i : {0, 1}) {  // As cudnnGetConvolution2dForwardOutputDim.
    const int room = p.x.dims[2 + i] + 2 * p.padding[i] -
                     ((p.filter[2 + i] - 1) * p.dilation[i] + 1);
    if (room < 0 || p.y.dims[2 + i] != 1 + room / p.stride[i]) {
      return "the output's size does not follow from the others";
    }
  }
  return nullptr;
}

int64_t FilterSize(const ConvolutionProblem& p) {
  return int64_t{p.filter[0]} * p.filter[1] * p.filter[2] * p.filter[3];
}

// Calls visit(place in x, place in the filter, place in y, count) for each run
// of products whose factors are neighbours.
template <typename Visit>
void ForEachRun(const ConvolutionProblem& p, Visit visit) {
  const Image x(p.x);
  const Image y(p.y);
  const auto [filters, channels, height, width] = p.filter;
  const bool joined = p.groups == 1 && p.dilation[1] == 1;
  for (int64_t pixel = 0; pixel < y.n * y.h * y.w; ++pixel) {
    const int64_t image = pixel / y.w / y.h;
    const int64_t down = pixel / y.w % y.h;
    const int64_t across = pixel % y.w;
    for (int r = 0; r < height; ++r) {
      const int64_t i = down * p.stride[0] - p.padding[0] + r * p.dilation[0];
      for (int s = 0; s < width && i >= 0 && i < x.h; ++s) {
        const int64_t j =
            across * p.stride[1] - p.padding[1] + s * p.dilation[1];
        if (j < 0 || j >= x.w) continue;
        const int taps =
            joined ? std::min(width - s, static_cast<int>(x.w - j)) : 1;
        for (int64_t k = 0; k < filters; ++k) {
          visit(x.At(image, i, j) + k / (filters / p.groups) * channels,
                ((k * height + r) * width + s) * channels,
                y.At(image, down, across) + k, taps * channels);
        }
        s += taps - 1;
      }
    }
  }
}

void RunConvolution(const ConvolutionProblem& p, int algorithm,
                    const cuda::ConvolutionData& data) {
  const auto fetch = [&](const float* address, int64_t size, Pass writer) {
    std::vector<float> values(size);
    if (p.pass == writer) return values;
    std::copy_n(FloatsOnHost(address), size, values.begin());
    if (p.tf32 || algorithm == kWinograd) {
      std::ranges::transform(values, values.begin(), ToTf32);
    }
    return values;
  };
  auto x = fetch(data.x, Image(p.x).extent(), Pass::kBackwardData);
  auto filter = fetch(data.filter, FilterSize(p), Pass::kBackwardFilter);
  auto y = fetch(data.y, Image(p.y).extent(), Pass::kForward);
  ForEachRun(p, [&](int64_t i, int64_t k, int64_t j, int count) {
    if (p.pass == Pass::kForward) {
      y[j] += Dot(&x[i], &filter[k], count);
    } else if (p.pass == Pass::kBackwardData) {
      for (int c = 0; c < count; ++c) x[i + c] += y[j] * filter[k + c];
    } else {
      for (int c = 0; c < count; ++c) filter[k + c] += y[j] * x[i + c];
    }
  });

  static std::atomic<int> runs = 0;
  const float wobble =
      algorithm == kAtomics ? static_cast<float>(++runs % 7) * 0x1p-23F : 0;
  const auto deliver = [&](const std::vector<float>& sums, float* address) {
    float* to = FloatsOnHost(address);
    for (size_t i = 0; i < sums.size(); ++i) {
      to[i] = sums[i] * (1 + wobble) + (data.accumulate ? to[i] : 0);
    }
  };
  if (p.pass == Pass::kForward) deliver(y, data.y);
  if (p.pass == Pass::kBackwardData) deliver(x, data.x);
  if (p.pass == Pass::kBackwardFilter) deliver(filter, data.filter);
}

}  // namespace

absl::StatusOr<std::vector<cuda::ConvolutionAlgorithm>> EmulatedDnn::Algorithms(
    const ConvolutionProblem& problem) {
  RETURN_IF_ERROR(Admit("cudnnGetConvolutionAlgorithm_v7", problem.x.dims[0],
                        ConvolutionFault(problem)));
  RETURN_IF_ERROR(Load(problem));
  return std::vector<cuda::ConvolutionAlgorithm>{{kWinograd, true, true},
                                                 {kAtomics, false, false},
                                                 {kGreedy, true, false},
                                                 {kImplicitGemm, true, false}};
}

absl::StatusOr<int64_t> EmulatedDnn::WorkspaceBytes(
    const ConvolutionProblem& problem, int algorithm) {
  RETURN_IF_ERROR(Admit("cudnnGetConvolutionWorkspaceSize", problem.x.dims[0],
                        ConvolutionFault(problem)));
  if (algorithm == kGreedy) return int64_t{1} << 33;
  // It need not grow with the batch, nor be there at all.
  return FilterSize(problem) * (problem.x.dims[0] % 3);
}

absl::Status EmulatedDnn::Convolve(const ConvolutionProblem& problem,
                                   int algorithm,
                                   const cuda::ConvolutionData& data,
                                   cuda::Workspace workspace) {
  const Pass pass = problem.pass;
  RETURN_IF_ERROR(
      Admit(NameOf(pass), problem.x.dims[0], ConvolutionFault(problem)));
  ASSIGN_OR_RETURN(const int64_t needed, WorkspaceBytes(problem, algorithm));
  const auto use = [&](const float* address, int64_t floats, Pass writer) {
    return pass == writer ? Writes(address, floats) : Reads(address, floats);
  };
  return Submit(NameOf(pass),
                {problem,
                 &Counters::convolutions_run,
                 {use(data.x, Image(problem.x).extent(), Pass::kBackwardData),
                  use(data.filter, FilterSize(problem), Pass::kBackwardFilter),
                  use(data.y, Image(problem.y).extent(), Pass::kForward)},
                 workspace,
                 needed},
                [=] {
                  RunConvolution(problem, algorithm, data);
                  return absl::OkStatus();
                });
}

}  // namespace reflexd::emulator
