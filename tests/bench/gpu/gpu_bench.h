#pragma once

// The parts of gpu_bench. Each prints Markdown a line at a time, so that a run
// that is cut off keeps what it had measured.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/status.h"
#include "core/devices/cuda_module.h"
#include "core/devices/timing.h"

namespace reflexd {

inline constexpr const char* kPolicies[] = {"quadrotor", "legged",
                                            "recurrent_legged"};
inline constexpr double kMeasuredSeconds = 0.5;
inline constexpr double kTolerance = 1e-4;

struct Bench {
  // A rehearsal takes only the first two, as the emulator is slow.
  std::vector<int64_t> Sizes(std::vector<int64_t> sizes) const {
    if (rehearsal) sizes.resize(2);
    return sizes;
  }
  absl::StatusOr<std::unique_ptr<Backend>> OpenGpu(
      const CudaOptions& options = {}) const {
    return OpenCudaModule(CudaModulePath(), options);
  }
  absl::StatusOr<Graph> Policy(const std::string& name) const;

  std::string policies;  // A folder.
  bool rehearsal = false;
};

// In microseconds.
struct Times {
  double median = 0;
  double p99 = 0;
};

// Calls `step` for a while to warm up, and then for `seconds`.
inline absl::StatusOr<Times> TimeFor(double seconds,
                                     absl::FunctionRef<absl::Status()> step) {
  std::vector<double> times;
  for (const double share : {0.4, 1.0}) {
    times.clear();
    for (const double end = SteadySeconds() + share * seconds;
         times.empty() || SteadySeconds() < end;) {
      const double start = SteadySeconds();
      RETURN_IF_ERROR(step());
      times.push_back((SteadySeconds() - start) * 1e6);
    }
  }
  std::ranges::sort(times);
  return Times{times[times.size() / 2], times[times.size() * 99 / 100]};
}

// From host buffer to host buffer.
absl::StatusOr<Times> TimeSteps(Backend& backend, const Graph& graph,
                                int64_t rows, double seconds);
// Adam on the mean squared error, from a batch on the host to its loss.
absl::StatusOr<Times> TimeTraining(Backend& backend, const Graph& graph,
                                   int64_t window, int64_t batch,
                                   double seconds);

// These two also write JSON lines for the peers.
absl::Status BenchSteps(const Bench& bench, std::ostream& results);
absl::Status BenchTraining(const Bench& bench, std::ostream& results);
// The server has each policy on the GPU, and as "cpu-POLICY" on the CPU.
absl::Status BenchClient(const Bench& bench, const std::string& address);
absl::Status Sweep(const Bench& bench);

}  // namespace reflexd
