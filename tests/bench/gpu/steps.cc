// One step of each policy on the GPU, from host buffer to host buffer.

#include <cmath>
#include <ostream>

#include "absl/strings/str_join.h"
#include "core/cpu/cpu_backend.h"
#include "core/devices/sample_inputs.h"
#include "tests/bench/gpu/gpu_bench.h"

namespace reflexd {
namespace {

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
    const InputValues inputs = input;
    float* outputs = output.data();
    const Slot* to = &slots_[from_ == slots_.data() ? rows : 0];
    return lane_->Run({rows, &inputs, &outputs, std::exchange(from_, to), to,
                       &executable_->plan().normalizers, finite_.data(),
                       copies_.empty() ? nullptr : copies_.data()});
  }

  // As for a token in each row.
  void WantStates() {
    const int64_t size = executable_->plan().state_size();
    states_.resize(finite_.size() * size);
    for (size_t row = 0; row < finite_.size(); ++row) {
      copies_.push_back(states_.data() + row * size);
    }
  }

  absl::StatusOr<Times> Time(double seconds) {
    return TimeFor(seconds, [&] { return Step(); });
  }

  std::vector<float> input;
  std::vector<float> output;

 private:
  std::unique_ptr<Executable> executable_;
  std::unique_ptr<Lane> lane_;
  std::vector<Slot> slots_;
  const Slot* from_ = nullptr;
  std::vector<uint8_t> finite_;
  std::vector<float> states_;
  std::vector<float*> copies_;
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

  ASSIGN_OR_RETURN(const Times plain, on_gpu.Time(kMeasuredSeconds));
  on_gpu.WantStates();
  ASSIGN_OR_RETURN(const Times states, on_gpu.Time(kMeasuredSeconds / 2));
  ASSIGN_OR_RETURN(const Times host, on_cpu.Time(kMeasuredSeconds / 2));
  absl::PrintF("| %s | %d | %.1f | %.1f | %.1f | %.1f |\n", policy, rows,
               plain.median, plain.p99, states.median, host.median);
  results << absl::StreamFormat(
                 R"({"policy": "%s", "rows": %d, "microseconds": %f, )"
                 R"("first_row": [%s], "second_output": [%s]})",
                 policy, rows, plain.median,
                 JsonList(on_gpu.input, plan->input_size()), second_output)
          << std::endl;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Times> TimeSteps(Backend& backend, const Graph& graph,
                                int64_t rows, double seconds) {
  ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
  Robots robots;
  RETURN_IF_ERROR(robots.Load(backend, plan, rows));
  return robots.Time(seconds);
}

absl::Status BenchSteps(const Bench& bench, std::ostream& results) {
  ASSIGN_OR_RETURN(const auto gpu, bench.OpenGpu());
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  absl::PrintF(
      "One step, from host buffer to host buffer, in µs. The targets on an "
      "H100 "
      "are 20 for one quadrotor row and 100 for 4,096.\n\n"
      "| policy | rows | median | p99 | median with every state | one CPU "
      "thread |\n| --- | --- | --- | --- | --- | --- |\n");
  for (const char* policy : kPolicies) {
    ASSIGN_OR_RETURN(Graph graph, bench.Policy(policy));
    ASSIGN_OR_RETURN(const auto plan, MakePlan(std::move(graph)));
    for (const int64_t rows : bench.Sizes({1, 64, 4096})) {
      RETURN_IF_ERROR(RunCase(*gpu, *cpu, policy, plan, rows, results));
    }
  }
  return absl::OkStatus();
}

}  // namespace reflexd
