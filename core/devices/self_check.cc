#include "core/devices/self_check.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/devices/jumps.h"
#include "core/devices/sample_inputs.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"

namespace reflexd {
namespace {

using Tensors = std::vector<Tensor>;

constexpr int64_t kSteps = 3;
// The reference runs only a few rows, which the device's batches repeat.
// A prime, so that the pattern does not line up with a tile.
constexpr int64_t kDistinctRows = 7;
// Multiply-adds in one step. The scalar reference is a hundred times slower
// than the CPU backend.
constexpr int64_t kScalarWork = int64_t{1} << 24;
constexpr int64_t kCpuWork = int64_t{1} << 32;
constexpr int64_t kDeviceWork = int64_t{1} << 36;
// More rows than a GPU has multiprocessors, which is where kernels change.
constexpr int64_t kLargeBatch = 300;

struct Rounding {
  float step;        // About the relative error of one operation.
  double tolerance;  // Allowed at the end, relative to the outputs' size.
};

Rounding RoundingOf(Precision precision) {
  if (precision == Precision::kFp32) return {0x1p-21F, 1e-4};
  if (precision == Precision::kBf16) return {0x1p-8F, 4e-2};
  return {0x1p-10F, 1e-2};
}

// The rows' noise goes round `distinct` rows from number `first` on, as their
// inputs do after Repeat.
absl::StatusOr<Tensors> Run(Executable& executable, Lane& lane,
                            const Tensors& inputs, int64_t first = 0,
                            int64_t distinct = kDistinctRows) {
  const Plan& plan = executable.plan();
  const int64_t rows = inputs[0].shape[1];
  Tensors outputs;
  for (const PlannedPort& port : plan.outputs) {
    outputs.push_back(Tensor::Filled({kSteps, rows, port.size}, NAN));
  }
  std::vector<uint64_t> keys;
  for (int64_t i = 0; i < kSteps * rows; ++i)
    keys.push_back(SequenceStepKey(0, (first + i % rows) % distinct, i / rows));
  // Steps without state would otherwise be joined into one larger batch.
  const int64_t at_once = plan.state_size() == 0 ? 1 : kSteps;
  for (int64_t step = 0; step < kSteps; step += at_once) {
    std::vector<InputValues> from;
    for (const Tensor& input : inputs) {
      const size_t size = input.values.size() / kSteps;
      from.emplace_back(&input.values[size * step], size * at_once);
    }
    std::vector<float*> to;
    for (Tensor& output : outputs) {
      to.push_back(&output.values[output.values.size() / kSteps * step]);
    }
    RETURN_IF_ERROR(
        RunSequences(executable, lane,
                     {.steps = at_once,
                      .rows = rows,
                      .inputs = from,
                      .outputs = to,
                      .normalizers = &plan.normalizers,
                      .step_keys = absl::MakeSpan(keys).subspan(step * rows)}));
  }
  return outputs;
}

// Tensors [steps, rows, size] whose rows go round those of `tensors`, from
// number `first` on.
Tensors Repeat(const Tensors& tensors, int64_t first, int64_t rows) {
  Tensors result;
  for (const Tensor& tensor : tensors) {
    const int64_t distinct = tensor.shape[1];
    const int64_t size = std::ssize(tensor.values) / kSteps / distinct;
    Tensor& copy = result.emplace_back(Tensor{{kSteps, rows, size}});
    for (int64_t step = 0; step < kSteps; ++step) {
      for (int64_t row = first; row < first + rows; ++row) {
        const float* from =
            &tensor.values[(step * distinct + row % distinct) * size];
        copy.values.insert(copy.values.end(), from, from + size);
      }
    }
  }
  return result;
}

// How far apart two runs are in one output.
class Distance {
 public:
  explicit Distance(bool jumps) : jumps_(jumps) {}

  void Add(const Tensor& a, const Tensor& b) {
    for (size_t i = 0; i < a.values.size(); ++i) {
      const double difference = std::abs(double{a.values[i]} - b.values[i]);
      largest_ =
          std::isnan(difference) ? INFINITY : std::max(largest_, difference);
      if (jumps_) differences_.push_back(difference);
    }
  }

  // Infinite if either had a NaN.
  double Largest() && {
    if (!jumps_ || std::isinf(largest_)) return largest_;
    const auto kept =
        differences_.begin() + std::ssize(differences_) * 3 / 4 - 1;
    std::ranges::nth_element(differences_, kept);
    return *kept;
  }

 private:
  bool jumps_;
  double largest_ = 0;
  std::vector<double> differences_;
};

struct Expectation {
  Tensors inputs;
  Tensors outputs;
  // For each output port.
  std::vector<bool> jumps;
  std::vector<double> tolerances;
};

// An honest model may have large outputs, or amplify rounding. So the tolerance
// grows with the outputs, and with how far the reference's own move when its
// inputs are off by a rounding error.
absl::StatusOr<Expectation> Expect(Executable& reference, float spread,
                                   Rounding rounding) {
  constexpr double kLeastSize = 0.1;
  constexpr double kSensitivityMargin = 16;
  const Plan& plan = reference.plan();
  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, reference.NewLane());
  SampleOptions sample{kSteps, AffordableRows(plan, kDistinctRows, kCpuWork),
                       spread};
  Expectation expected{SampleInputs(plan, sample)};
  ASSIGN_OR_RETURN(expected.outputs, Run(reference, *lane, expected.inputs));
  expected.jumps = OutputsThatJump(plan.program);
  sample.jitter = rounding.step;
  ASSIGN_OR_RETURN(const Tensors moved,
                   Run(reference, *lane, SampleInputs(plan, sample)));
  for (size_t i = 0; i < moved.size(); ++i) {
    double size = kLeastSize;
    for (const double value : expected.outputs[i].values) {
      size = std::max(size, std::abs(value));
    }
    Distance sensitivity(expected.jumps[i]);
    sensitivity.Add(moved[i], expected.outputs[i]);
    expected.tolerances.push_back(rounding.tolerance * size +
                                  kSensitivityMargin *
                                      std::move(sensitivity).Largest());
  }
  return expected;
}

absl::StatusOr<Expectation> ExpectFinite(const Plan& plan, Backend& cpu,
                                         Rounding rounding) {
  const std::unique_ptr<Backend> scalar = NewReferenceBackend();
  Backend& backend =
      plan.work_per_row * kDistinctRows <= kScalarWork ? *scalar : cpu;
  ASSIGN_OR_RETURN(const std::unique_ptr<Executable> reference,
                   backend.Compile(std::make_shared<const Plan>(plan), {}));
  for (const float spread : {1.0F, 1e-3F, 0.0F}) {
    absl::StatusOr<Expectation> expected = Expect(*reference, spread, rounding);
    if (!absl::IsOutOfRange(expected.status())) return expected;
  }
  return absl::FailedPreconditionError(
      "the self-check found no input for which the model's result is finite; "
      "check its weights, or use the device 'cpu'");
}

// For each output, over as many batches of `rows` as it takes to run every row
// that is expected.
absl::StatusOr<std::vector<Distance>> Compare(Executable& executable,
                                              Lane& lane,
                                              const Expectation& expected,
                                              int64_t rows) {
  std::vector<Distance> distances(expected.jumps.begin(), expected.jumps.end());
  const int64_t distinct = expected.inputs[0].shape[1];
  for (int64_t first = 0; first < distinct; first += rows) {
    ASSIGN_OR_RETURN(const Tensors actual,
                     Run(executable, lane, Repeat(expected.inputs, first, rows),
                         first, distinct));
    const Tensors wanted = Repeat(expected.outputs, first, rows);
    for (size_t i = 0; i < wanted.size(); ++i) {
      distances[i].Add(actual[i], wanted[i]);
    }
  }
  return distances;
}

}  // namespace

absl::StatusOr<double> SelfCheck(Executable& executable, Backend& cpu,
                                 Precision precision, int64_t expected_batch) {
  const Plan& plan = executable.plan();
  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, executable.NewLane());
  ASSIGN_OR_RETURN(const Expectation expected,
                   ExpectFinite(plan, cpu, RoundingOf(precision)));
  const auto mismatch = [&](int64_t rows, const std::string& what) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the self-check failed at batch size %d: %s; use %s", rows, what,
        precision == Precision::kFp32
            ? "the device 'cpu', and test this GPU with the GPU bundle"
            : "the precision fp32"));
  };

  std::set<int64_t> batch_sizes;
  for (const int64_t rows :
       {int64_t{1}, int64_t{3}, int64_t{33}, kLargeBatch, expected_batch}) {
    batch_sizes.insert(AffordableRows(plan, rows, kDeviceWork));
  }
  double largest = 0;
  for (const int64_t rows : batch_sizes) {
    auto distances = Compare(executable, *lane, expected, rows);
    if (absl::IsOutOfRange(distances.status())) {
      return mismatch(rows, "a result is not finite where the reference's is");
    }
    RETURN_IF_ERROR(distances.status());
    for (size_t i = 0; i < distances->size(); ++i) {
      const double error = std::move((*distances)[i]).Largest();
      if (error > expected.tolerances[i]) {
        return mismatch(
            rows, absl::StrFormat("output %s is %.3g off the reference, where "
                                  "rounding explains %.3g",
                                  Quote(plan.graph->outputs()[i].name), error,
                                  expected.tolerances[i]));
      }
      largest = std::max(largest, error);
    }
  }
  return largest;
}

}  // namespace reflexd
