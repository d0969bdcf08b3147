// One step of each policy on the GPU, from host buffer to host buffer.
//
//   gpu_bench MODULE                      names the device, or exits with 3
//   gpu_bench MODULE POLICY_DIR RESULTS   prints a table, and writes RESULTS as
//                                         JSON lines for peers.py

#include <algorithm>
#include <cmath>
#include <fstream>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/cpu/cpu_backend.h"
#include "core/devices/cuda_module.h"
#include "core/devices/sample_inputs.h"
#include "core/devices/timing.h"
#include "core/formats/checkpoint.h"

namespace reflexd {
namespace {

constexpr int kNoGpuExitCode = 3;
constexpr double kWarmUpSeconds = 0.2;
constexpr double kMeasuredSeconds = 0.5;
constexpr double kTolerance = 1e-4;

// As the server steps: from slab slots to others, with the results checked to
// be finite.
class Robots {
 public:
  absl::Status Load(Backend& backend, std::shared_ptr<const Plan> plan,
                    int64_t rows) {
    input = SampleInputs(*plan, {.rows = rows})[0].values;
    output.resize(rows * plan->output_size());
    finite_.resize(rows);
    slots_.resize(3 * rows, kInitialSlot);
    from_ = &slots_[2 * rows];
    ASSIGN_OR_RETURN(executable_, backend.Compile(std::move(plan), {}));
    ASSIGN_OR_RETURN(lane_, executable_->NewLane());
    return executable_->slab().Allocate({slots_.data(), 2 * finite_.size()});
  }

  absl::Status Step() {
    const int64_t rows = std::ssize(finite_);
    const float* inputs = input.data();
    float* outputs = output.data();
    const Slot* to = &slots_[from_ == slots_.data() ? rows : 0];
    return lane_->Run({rows, &inputs, &outputs, std::exchange(from_, to), to,
                       &executable_->plan().normalizers, finite_.data()});
  }

  // Each step's time in microseconds, sorted.
  absl::StatusOr<std::vector<double>> StepFor(double seconds) {
    std::vector<double> times;
    for (const double end = SteadySeconds() + seconds;
         times.empty() || SteadySeconds() < end;) {
      const double start = SteadySeconds();
      RETURN_IF_ERROR(Step());
      times.push_back((SteadySeconds() - start) * 1e6);
    }
    std::ranges::sort(times);
    return times;
  }

  std::vector<float> input;
  std::vector<float> output;

 private:
  std::unique_ptr<Executable> executable_;
  std::unique_ptr<Lane> lane_;
  std::vector<Slot> slots_;
  const Slot* from_ = nullptr;
  std::vector<uint8_t> finite_;
};

std::string JsonList(const std::vector<float>& values, int64_t count) {
  return absl::StrJoin(values.begin(), values.begin() + count, ",",
                       [](std::string* text, float value) {
                         absl::StrAppendFormat(text, "%.9g", value);
                       });
}

absl::Status RunCase(Backend& gpu, Backend& cpu, const char* policy,
                     const std::shared_ptr<const Plan>& plan, int64_t rows,
                     std::ostream& results) {
  Robots on_gpu;
  Robots on_cpu;
  RETURN_IF_ERROR(on_gpu.Load(gpu, plan, rows));
  RETURN_IF_ERROR(on_cpu.Load(cpu, plan, rows));
  for (Robots* robots : {&on_gpu, &on_gpu, &on_cpu, &on_cpu}) {
    RETURN_IF_ERROR(robots->Step());
  }
  if (!std::ranges::equal(on_gpu.output, on_cpu.output, [](float a, float b) {
        return std::abs(a - b) <= kTolerance;
      })) {
    return absl::InternalError(absl::StrFormat(
        "%s at %d rows: the GPU disagrees with the CPU", policy, rows));
  }
  const std::string second_output =
      JsonList(on_cpu.output, plan->output_size());

  RETURN_IF_ERROR(on_gpu.StepFor(kWarmUpSeconds).status());
  ASSIGN_OR_RETURN(const auto times, on_gpu.StepFor(kMeasuredSeconds));
  ASSIGN_OR_RETURN(const auto cpu_times, on_cpu.StepFor(kWarmUpSeconds));
  const double median = times[times.size() / 2];
  absl::PrintF("| %s | %d | %.1f | %.1f | %.1f |\n", policy, rows, median,
               times[times.size() * 99 / 100], cpu_times[cpu_times.size() / 2]);
  results << absl::StreamFormat(
                 R"({"policy": "%s", "rows": %d, "microseconds": %f, )"
                 R"("first_row": [%s], "second_output": [%s]})",
                 policy, rows, median,
                 JsonList(on_gpu.input, plan->input_size()), second_output)
          << std::endl;
  return results ? absl::OkStatus()
                 : absl::InternalError("cannot write the results");
}

absl::Status Run(Backend& gpu, const std::string& policies,
                 const char* results_path) {
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  std::ofstream results(results_path);
  absl::PrintF(
      "| policy | rows | median, µs | p99, µs | one CPU thread, µs |\n"
      "| --- | --- | --- | --- | --- |\n");
  for (const char* policy : {"quadrotor", "legged", "recurrent_legged"}) {
    ASSIGN_OR_RETURN(Checkpoint checkpoint,
                     LoadCheckpoint(policies + "/" + policy + ".json"));
    ASSIGN_OR_RETURN(const auto plan, MakePlan(std::move(checkpoint.graph)));
    for (const int64_t rows : {1, 64, 4096}) {
      RETURN_IF_ERROR(RunCase(gpu, *cpu, policy, plan, rows, results));
    }
  }
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  if (argc != 2 && argc != 4) {
    absl::FPrintF(stderr, "usage: gpu_bench MODULE [POLICY_DIR RESULTS]\n");
    return 2;
  }
  const auto gpu = OpenCudaModule(argv[1]);
  absl::Status status = gpu.status();
  if (gpu.ok() && argc == 2) absl::PrintF("%s\n", (*gpu)->description());
  if (gpu.ok() && argc == 4) status = Run(**gpu, argv[2], argv[3]);
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "%s\n", status.message());
  return absl::IsUnavailable(gpu.status()) ? kNoGpuExitCode : 1;
}

}  // namespace
}  // namespace reflexd

int main(int argc, char** argv) { return reflexd::Main(argc, argv); }
