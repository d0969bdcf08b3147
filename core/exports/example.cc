#include "core/exports/example.h"

#include <algorithm>

#include "core/base/random.h"
#include "core/base/status.h"
#include "core/cpu/cpu_backend.h"
#include "core/layers/standardize.h"
#include "core/plan/sequence.h"

namespace reflexd::exports {
namespace {

constexpr int64_t kExampleWork = int64_t{1} << 28;  // Multiply-adds.
constexpr int64_t kMaxStepWork = int64_t{1} << 35;

// Where inputs are drawn from. A model that takes a logarithm or an index of
// its input needs one of the later ones.
struct Spread {
  float center;
  float radius;
};
constexpr Spread kSpreads[] = {{0, 1}, {0.5F, 0.4F}, {1, 0}, {0, 0}};

const Node* NormalizerOf(const Graph& graph, ValueId input) {
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() == Standardize::kType && node.inputs[0] == input) {
      return &node;
    }
  }
  return nullptr;
}

void Draw(const PlannedPort& port, const Node* normalizer, Spread spread,
          Random& random, std::vector<float>& values) {
  // An integer port with no known range is likely a flag or a small count.
  const float highest = port.highest < kLargestWhole ? port.highest : 1;
  for (size_t i = 0; i < values.size(); ++i) {
    float& x = values[i] = spread.center + random.Uniform(spread.radius);
    if (port.whole) {
      x = spread.radius == 0 ? std::min(x, highest)
                             : static_cast<float>(random.Below(
                                   static_cast<int64_t>(highest) + 1));
    } else if (normalizer != nullptr && spread.radius > 0) {
      const auto mean = normalizer->parameter(Standardize::kMean);
      const auto precision = normalizer->parameter(Standardize::kPrecision);
      x = mean[i % mean.size()] +
          x / Standardize::Scale(precision[i % mean.size()]);
    }
  }
}

}  // namespace

int64_t AffordableSteps(const Plan& plan, int64_t most, int64_t values) {
  const int64_t steps =
      std::min(values / (plan.input_size() + plan.output_size()),
               kExampleWork / (plan.work_per_row + 1));
  return std::clamp<int64_t>(steps, plan.state_size() > 0 ? 2 : 1, most);
}

absl::StatusOr<Example> MakeExample(const std::shared_ptr<const Plan>& plan,
                                    int64_t steps, int64_t rows) {
  if (plan->work_per_row > kMaxStepWork) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "one step takes %d multiply-adds, and the limit for making an example "
        "is %d; use ONNX",
        plan->work_per_row, kMaxStepWork));
  }
  const Graph& graph = *plan->graph;
  ASSIGN_OR_RETURN(const auto backend, NewCpuBackend());
  ASSIGN_OR_RETURN(const auto executable, backend->Compile(plan, {}));
  for (const Spread spread : kSpreads) {
    Example example;
    Random random(0);
    bool finite = true;
    for (size_t i = 0; i < graph.inputs().size(); ++i) {
      const ValueId input = graph.inputs()[i].value;
      Shape shape = graph.shape(input);
      shape.insert(shape.begin(), {steps, rows});
      std::vector<float>& values =
          example.inputs.emplace_back(Tensor::Filled(shape, 0)).values;
      Draw(plan->inputs[i], NormalizerOf(graph, input), spread, random, values);
      finite &= !FindNonFinite(values);
    }
    auto outputs = RunSequences(*executable, example.inputs);
    if (!finite || absl::IsOutOfRange(outputs.status())) continue;
    ASSIGN_OR_RETURN(example.outputs, std::move(outputs));
    return example;
  }
  return absl::FailedPreconditionError(
      "the file needs an example, and no input that was tried has finite "
      "outputs; add an 'example' to the model's JSON description");
}

}  // namespace reflexd::exports
