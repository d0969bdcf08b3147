#include "core/devices/sample_inputs.h"

#include <algorithm>
#include <utility>

#include "core/base/random.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxFloats = int64_t{1} << 22;

// The means of the Standardize that reads `input`, if any. Its scales follow.
absl::Span<const float> MeansOf(const Plan& plan, ops::BufferId input) {
  for (const ops::Op& op : plan.program.ops) {
    if (op.inputs.size() < 2 || op.inputs[0] != input) continue;
    const ops::Buffer& means = plan.program.buffers[op.inputs[1]];
    if (means.kind == ops::Buffer::Kind::kNormalizers) {
      return {&plan.normalizers.values[means.offset],
              static_cast<size_t>(means.size)};
    }
  }
  return {};
}

// Where a port has no stated range, only 0 and 1 are likely to mean something.
float WholeSample(const PlannedPort& port, Random& random) {
  const float highest = port.highest < kLargestWhole ? port.highest : 1;
  return static_cast<float>(random.Below(static_cast<int64_t>(highest) + 1));
}

}  // namespace

std::vector<Tensor> SampleInputs(const Plan& plan,
                                 const SampleOptions& options) {
  Random random(1);
  std::vector<Tensor> tensors;
  for (const PlannedPort& port : plan.inputs) {
    const size_t index = tensors.size();
    Shape shape = plan.graph->shape(plan.graph->inputs()[index].value);
    shape.insert(shape.begin(), {options.steps, options.rows});
    Tensor& tensor = tensors.emplace_back(Tensor::Filled(std::move(shape), 0));
    const auto means = MeansOf(plan, plan.program.inputs[index]);
    for (size_t i = 0; i < tensor.values.size(); ++i) {
      float value = random.Uniform(options.spread);
      value *= 1 + random.Uniform(options.jitter);
      if (!means.empty()) {
        const float* mean = &means[i % means.size()];
        value = *mean + value / mean[means.size()];
      }
      tensor.values[i] = port.whole ? WholeSample(port, random) : value;
    }
  }
  return tensors;
}

int64_t AffordableRows(const Plan& plan, int64_t wanted, int64_t work) {
  const int64_t floats =
      plan.state_size() + plan.input_size() + plan.output_size();
  return std::max<int64_t>(
      1, std::min({wanted, kMaxFloats / floats, work / plan.work_per_row}));
}

}  // namespace reflexd
