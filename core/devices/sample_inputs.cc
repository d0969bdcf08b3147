#include "core/devices/sample_inputs.h"

#include <algorithm>
#include <utility>

#include "core/base/random.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxFloats = int64_t{1} << 22;

// The means, followed by the scales, or null.
const float* NormalizerOf(const Plan& plan, const Operand& port) {
  for (const Op& op : plan.ops) {
    if (op.As<Standardize>() != nullptr && op.inputs[0].port == port.port) {
      return &plan.normalizers.values[op.normalizer_offset];
    }
  }
  return nullptr;
}

}  // namespace

std::vector<Tensor> SampleInputs(const Plan& plan,
                                 const SampleOptions& options) {
  Random random(1);
  std::vector<Tensor> tensors;
  for (const Operand& port : plan.inputs) {
    Shape shape = plan.graph->shape(plan.graph->inputs()[port.port].value);
    shape.insert(shape.begin(), {options.steps, options.rows});
    Tensor& tensor = tensors.emplace_back(Tensor::Filled(std::move(shape), 0));
    const float* mean = NormalizerOf(plan, port);
    for (size_t i = 0; i < tensor.values.size(); ++i) {
      float value = random.Uniform(options.spread);
      value *= 1 + random.Uniform(options.jitter);
      if (mean != nullptr) {
        const size_t feature = i % port.width;
        value = mean[feature] + value / mean[port.width + feature];
      }
      tensor.values[i] = value;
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
