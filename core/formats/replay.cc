#include "core/formats/replay.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/random.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cpu/cpu_backend.h"
#include "core/plan/sequence.h"

namespace reflexd {
namespace {

// The part of an example that is run stays within these.
constexpr int64_t kMaxWork = int64_t{1} << 30;  // Multiply-adds.
constexpr int64_t kMaxValues = int64_t{1} << 22;
// One row is run regardless, unless it alone is beyond these.
constexpr int64_t kMaxRowWork = int64_t{1} << 35;
constexpr int64_t kMaxRowValues = int64_t{1} << 24;
constexpr int64_t kWorkPerOp = 256;  // The cost of a call, in multiply-adds.

// An output's tolerance is the sum of four terms. Three cover rounding at the
// scale of its feature, of its port and of 1. The last covers models that
// amplify rounding: it is measured by nudging the inputs by about two ulps.
struct Tolerances {
  double feature;
  double port;
  double absolute;
  double drift;  // A multiple of what the nudge changes.
  float nudge;
};
// Mistaking FAST_TANH for tanh costs about 1e-2 of a feature's scale.
constexpr Tolerances kFloat32Tolerances = {2e-4, 1e-5, 1e-6, 16, 0x1p-22F};
// Each sum of a layer may have been rounded to eight bits.
constexpr Tolerances kBfloat16Tolerances = {2e-2, 2e-2, 1e-6, 2, 0x1p-7F};

// A device may differ from the CPU by as much as its self-check allows.
Tolerances ServingTolerances(Precision precision) {
  if (precision == Precision::kFp32) return {2e-4, 1e-4, 1e-5, 16, 0x1p-21F};
  if (precision == Precision::kBf16) return {2e-4, 4e-2, 4e-3, 16, 0x1p-8F};
  return {2e-4, 1e-2, 1e-3, 16, 0x1p-10F};
}

absl::Status CheckTensors(const Graph& graph, const std::vector<Port>& ports,
                          const std::vector<Tensor>& tensors,
                          const Shape& first, const char* side) {
  for (size_t i = 0; i < ports.size(); ++i) {
    Shape shape = graph.shape(ports[i].value);
    shape.insert(shape.begin(), {first[0], first[1]});
    if (tensors[i].shape != shape) {
      return Invalid("the example's %s %s has shape %s where the model has %s",
                     side, Quote(ports[i].name), ShapeText(tensors[i].shape),
                     ShapeText(shape));
    }
    if (const auto bad = FindNonFinite(tensors[i].values)) {
      return Invalid("value %d of the example's %s %s is non-finite", *bad,
                     side, Quote(ports[i].name));
    }
  }
  return absl::OkStatus();
}

// The first steps of the first rows.
Tensor Prefix(const Tensor& tensor, int64_t steps, int64_t rows) {
  Tensor prefix{.shape = tensor.shape};
  prefix.shape[0] = steps;
  prefix.shape[1] = rows;
  const int64_t stride = std::ssize(tensor.values) / tensor.shape[0];
  for (int64_t step = 0; step < steps; ++step) {
    const auto start = tensor.values.begin() + step * stride;
    prefix.values.insert(prefix.values.end(), start,
                         start + stride / tensor.shape[1] * rows);
  }
  return prefix;
}

int64_t PortValues(const Plan& plan) {
  return plan.input_size() + plan.output_size();
}

bool IsTooLargeToReplay(const Plan& plan) {
  return plan.work_per_row > kMaxRowWork ||
         PortValues(plan) + plan.arena_size > kMaxRowValues;
}

// How many steps of single rows fit the bounds.
int64_t AffordableRows(const Plan& plan) {
  const int64_t work = plan.work_per_row + kWorkPerOp * plan.op_runs;
  return std::max<int64_t>(
      1, std::min(kMaxWork / work, kMaxValues / PortValues(plan)));
}

void Compare(const std::string& port, const Tensor& expected,
             const Tensor& actual, const Tensor& nudged,
             const Tolerances& allowed, bool jumps, Replay& replay) {
  const int64_t rows = expected.shape[1];
  const int64_t step_size = std::ssize(expected.values) / expected.shape[0];
  const int64_t features = step_size / rows;
  std::vector<float> scales(features);
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    float& scale = scales[i % features];
    scale = std::max(scale, std::abs(expected.values[i]));
  }
  const double floor =
      allowed.absolute + allowed.port * *std::ranges::max_element(scales);

  int64_t excused = jumps ? std::ssize(expected.values) / 4 : 0;
  double drift = 0;  // The most that nudging has changed, up to this step.
  for (int64_t step = 0; step < expected.shape[0]; ++step) {
    const int64_t start = step * step_size;
    for (int64_t i = start; i < start + step_size && !jumps; ++i) {
      drift = std::max(drift,
                       std::abs(double{nudged.values[i]} - actual.values[i]));
    }
    for (int64_t i = start; i < start + step_size; ++i) {
      const double tolerance = floor + allowed.drift * drift +
                               allowed.feature * scales[i % features];
      const double misfit =
          std::abs(double{actual.values[i]} - expected.values[i]) / tolerance;
      if (misfit > 1 && excused-- > 0) continue;
      if (misfit <= replay.misfit) continue;
      replay.misfit = misfit;
      replay.worst = absl::StrFormat(
          "output %s at step %d, row %d, value %d is %.7g where the example "
          "has %.7g (tolerance %.2g)",
          Quote(port), step, i / features % rows, i % features,
          actual.values[i], expected.values[i], tolerance);
    }
  }
}

absl::StatusOr<Replay> RunExample(Executable& executable,
                                  const Example& example,
                                  const Tolerances& allowed,
                                  const std::vector<bool>& jumps) {
  const Plan& plan = executable.plan();
  const Shape& whole = example.inputs[0].shape;
  const int64_t affordable = AffordableRows(plan);
  const int64_t steps = std::min(whole[0], affordable);
  const int64_t rows = std::min(whole[1], affordable / steps);
  Replay replay;
  if (steps < whole[0] || rows < whole[1]) {
    replay.notice = absl::StrFormat(
        "The example is long, so only its first %d of %d steps and %d of %d "
        "rows were replayed.",
        steps, whole[0], rows, whole[1]);
  }

  std::vector<Tensor> inputs;
  for (const Tensor& input : example.inputs) {
    inputs.push_back(Prefix(input, steps, rows));
  }
  const auto actual = RunSequences(executable, inputs);
  if (absl::IsOutOfRange(actual.status())) {
    replay.misfit = std::numeric_limits<double>::infinity();
    replay.worst = std::string(actual.status().message());
    return replay;
  }
  RETURN_IF_ERROR(actual.status());
  replay.computed = {inputs, *actual};
  Random random(0);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (plan.inputs[i].whole) continue;
    for (float& x : inputs[i].values)
      x *= 1 + (random.Below(2) ? allowed.nudge : -allowed.nudge);
  }
  const auto nudged = RunSequences(executable, inputs);
  for (size_t i = 0; i < actual->size(); ++i) {
    Compare(plan.graph->outputs()[i].name,
            Prefix(example.outputs[i], steps, rows), (*actual)[i],
            (nudged.ok() ? *nudged : *actual)[i], allowed, jumps[i], replay);
  }
  return replay;
}

}  // namespace

absl::Status Replay::Accept(std::vector<std::string>& notices) const {
  if (misfit > 1) {
    return Invalid(
        "the model does not reproduce its own example: %s; the file is "
        "damaged, or was saved from another model than it describes",
        worst);
  }
  if (!notice.empty()) notices.push_back(notice);
  return absl::OkStatus();
}

absl::StatusOr<Replay> ReplayExample(const Graph& graph, const Example& example,
                                     ExamplePrecision precision) {
  if (example.inputs.size() != graph.inputs().size() ||
      example.outputs.size() != graph.outputs().size() ||
      example.inputs[0].shape.size() < 2) {
    return Invalid("the example needs a tensor [T, B, ...] for each port");
  }
  const Shape& whole = example.inputs[0].shape;
  RETURN_IF_ERROR(
      CheckTensors(graph, graph.inputs(), example.inputs, whole, "input"));
  RETURN_IF_ERROR(
      CheckTensors(graph, graph.outputs(), example.outputs, whole, "output"));

  ASSIGN_OR_RETURN(const auto plan, MakePlan(graph));
  if (IsTooLargeToReplay(*plan)) {
    return Replay{
        .notice = "The example was not replayed: even one step is too large."};
  }
  ASSIGN_OR_RETURN(const auto backend, NewCpuBackend());
  ASSIGN_OR_RETURN(const auto executable, backend->Compile(plan, {}));
  return RunExample(*executable, example,
                    precision == ExamplePrecision::kBfloat16
                        ? kBfloat16Tolerances
                        : kFloat32Tolerances,
                    std::vector<bool>(graph.outputs().size()));
}

absl::StatusOr<Replay> ReplayExampleOn(Executable& executable,
                                       const Example& example,
                                       Precision precision,
                                       const std::vector<bool>& jumps) {
  if (IsTooLargeToReplay(executable.plan())) return Replay{};
  return RunExample(executable, example, ServingTolerances(precision), jumps);
}

}  // namespace reflexd
