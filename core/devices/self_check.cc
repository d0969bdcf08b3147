#include "core/devices/self_check.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/devices/sample_inputs.h"
#include "core/plan/reference.h"
#include "core/plan/sequence.h"

namespace reflexd {
namespace {

using Tensors = std::vector<Tensor>;

constexpr int64_t kSteps = 3;
// The slow reference runs only a few rows, which the device's batches repeat.
// A prime, so that the pattern does not line up with a tile.
constexpr int64_t kDistinctRows = 7;
constexpr int64_t kReferenceWork = int64_t{1} << 26;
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

absl::StatusOr<Tensors> Run(Executable& executable, Lane& lane,
                            const Tensors& inputs) {
  const Plan& plan = executable.plan();
  const int64_t rows = inputs[0].shape[1];
  Tensors outputs;
  std::vector<float*> output_data;
  for (const PlannedPort& port : plan.outputs) {
    outputs.push_back(Tensor::Filled({kSteps, rows, port.size}, NAN));
    output_data.push_back(outputs.back().values.data());
  }
  std::vector<const float*> input_data;
  for (const Tensor& input : inputs) input_data.push_back(input.values.data());
  RETURN_IF_ERROR(
      RunSequences(executable, lane,
                   {kSteps, rows, input_data, output_data, &plan.normalizers}));
  return outputs;
}

// Tensors [steps, rows, size] whose rows go round those of `tensors`.
Tensors Repeat(const Tensors& tensors, int64_t rows) {
  Tensors result;
  for (const Tensor& tensor : tensors) {
    const int64_t distinct = tensor.shape[1];
    const int64_t size = std::ssize(tensor.values) / kSteps / distinct;
    Tensor& copy = result.emplace_back(Tensor{{kSteps, rows, size}});
    for (int64_t step = 0; step < kSteps; ++step) {
      for (int64_t row = 0; row < rows; ++row) {
        const float* from =
            &tensor.values[(step * distinct + row % distinct) * size];
        copy.values.insert(copy.values.end(), from, from + size);
      }
    }
  }
  return result;
}

// Infinite if either has a NaN.
double LargestDifference(const Tensor& a, const Tensor& b) {
  double largest = 0;
  for (size_t i = 0; i < a.values.size(); ++i) {
    const double difference = std::abs(double{a.values[i]} - b.values[i]);
    if (std::isnan(difference)) return INFINITY;
    largest = std::max(largest, difference);
  }
  return largest;
}

struct Expectation {
  Tensors inputs;
  Tensors outputs;
  std::vector<double> tolerances;  // For each output port.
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
  SampleOptions sample{
      kSteps, AffordableRows(plan, kDistinctRows, kReferenceWork), spread};
  Expectation expected{SampleInputs(plan, sample)};
  ASSIGN_OR_RETURN(expected.outputs, Run(reference, *lane, expected.inputs));
  sample.jitter = rounding.step;
  ASSIGN_OR_RETURN(const Tensors moved,
                   Run(reference, *lane, SampleInputs(plan, sample)));
  for (size_t i = 0; i < moved.size(); ++i) {
    double size = kLeastSize;
    for (const double value : expected.outputs[i].values) {
      size = std::max(size, std::abs(value));
    }
    expected.tolerances.push_back(
        rounding.tolerance * size +
        kSensitivityMargin * LargestDifference(moved[i], expected.outputs[i]));
  }
  return expected;
}

absl::StatusOr<Expectation> ExpectFinite(const Plan& plan, Rounding rounding) {
  const std::unique_ptr<Backend> backend = NewReferenceBackend();
  ASSIGN_OR_RETURN(const std::unique_ptr<Executable> reference,
                   backend->Compile(std::make_shared<const Plan>(plan), {}));
  for (const float spread : {1.0F, 1e-3F, 0.0F}) {
    absl::StatusOr<Expectation> expected = Expect(*reference, spread, rounding);
    if (!absl::IsOutOfRange(expected.status())) return expected;
  }
  return absl::FailedPreconditionError(
      "the self-check found no input for which the model's result is finite; "
      "check its weights, or use the device 'cpu'");
}

}  // namespace

absl::StatusOr<double> SelfCheck(Executable& executable, Precision precision,
                                 int64_t expected_batch) {
  const Plan& plan = executable.plan();
  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, executable.NewLane());
  ASSIGN_OR_RETURN(const Expectation expected,
                   ExpectFinite(plan, RoundingOf(precision)));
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
    const absl::StatusOr<Tensors> actual =
        Run(executable, *lane, Repeat(expected.inputs, rows));
    if (absl::IsOutOfRange(actual.status())) {
      return mismatch(rows, "a result is not finite where the reference's is");
    }
    RETURN_IF_ERROR(actual.status());
    const Tensors wanted = Repeat(expected.outputs, rows);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const double error = LargestDifference((*actual)[i], wanted[i]);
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
