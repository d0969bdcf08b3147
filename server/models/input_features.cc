#include "server/models/input_features.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "core/base/status.h"
#include "core/cpu/cpu_backend.h"
#include "core/layers/standardize.h"
#include "core/train/probe.h"

namespace reflexd {
namespace {

// Any layers may stand between a port and a normalizer. So this does not read
// them, but moves one element at a time and sees which features follow, around
// a few points that are too near zero for a clip to reach them.
class FeatureTracer {
 public:
  explicit FeatureTracer(const Plan& plan) : plan_(plan) {
    for (uint32_t port = 0; port < plan.inputs.size(); ++port) {
      if (plan.inputs[port].whole) continue;
      for (uint32_t i = 0; i < plan.inputs[port].size; ++i)
        elements_.push_back({.port = port, .element = i});
    }
  }

  absl::Status Run(Backend& cpu) {
    constexpr size_t kMostElements = 1024;
    if (elements_.size() > kMostElements) {
      return Invalid(
          "a normalizer does not read an input directly, and its inputs have "
          "%d values, of which at most %d can be traced",
          elements_.size(), kMostElements);
    }
    std::vector<Tensor> inputs;
    for (const PlannedPort& port : plan_.inputs) {
      inputs.push_back(Tensor::Filled({kSteps, rows(), port.size},
                                      port.whole ? port.lowest : 0));
    }
    for (size_t i = 0; i < elements_.size(); ++i) {
      const InputFeature& at = elements_[i];
      const int64_t size = plan_.inputs[at.port].size;
      float* values = inputs[at.port].values.data() + at.element;
      for (int64_t row = 0; row < kSteps * rows(); ++row)
        values[row * size] = Base(row % rows() / rows_of_point(), i);
      for (int point = 0; point < kPoints; ++point)
        values[(RowOf(point) + 1 + i) * size] += kMove;
    }
    ASSIGN_OR_RETURN(probe_, Probe::Run(cpu, *plan_.graph, inputs, {}));
    return absl::OkStatus();
  }

  // For value `index` of what enters a layer, which has `size` values a row.
  std::optional<InputFeature> Trace(ValueId value, int64_t size,
                                    int64_t index) const {
    const absl::Span<const float> values = probe_->values(value);
    if (std::ssize(values) != kSteps * rows() * size) return std::nullopt;
    const auto at = [&](int64_t row) -> double {
      return values[row * size + index];
    };
    std::optional<size_t> source;
    for (int point = 0; point < kPoints; ++point) {
      for (size_t i = 0; i < elements_.size(); ++i) {
        if (at(RowOf(point) + 1 + static_cast<int64_t>(i)) == at(RowOf(point)))
          continue;
        if (source.value_or(i) != i) return std::nullopt;
        source = i;
      }
    }
    if (!source) return std::nullopt;
    const int64_t moved = 1 + static_cast<int64_t>(*source);
    InputFeature found = elements_[*source];
    found.gain = (at(RowOf(0) + moved) - at(RowOf(0))) / kMove;
    found.offset = at(RowOf(0)) - found.gain * Base(0, *source);
    for (int point = 0; point < kPoints; ++point) {
      const double line =
          found.gain * (Base(point, *source) + kMove) + found.offset;
      const double slack =
          1e-4 * std::abs(found.gain) + 1e-6 * std::abs(found.offset);
      if (!(std::abs(at(RowOf(point) + moved) - line) < slack))
        return std::nullopt;
    }
    return found;
  }

 private:
  // Only the second step moves, so that a history's older frames stay still.
  static constexpr int64_t kSteps = 2;
  static constexpr int kPoints = 3;
  static constexpr float kMove = 0.125;

  static float Base(int64_t point, size_t element) {
    return static_cast<float>(1 + (element * 5 + point * 3) % 11) / 128;
  }
  int64_t rows_of_point() const { return 1 + std::ssize(elements_); }
  int64_t rows() const { return kPoints * rows_of_point(); }
  // In the second step. A row for each moved element follows it.
  int64_t RowOf(int point) const { return rows() + point * rows_of_point(); }

  const Plan& plan_;
  std::vector<InputFeature> elements_;
  std::unique_ptr<Probe> probe_;
};

}  // namespace

absl::StatusOr<std::vector<InputFeature>> FindInputFeatures(
    const Plan& plan, absl::Span<const Standardizer> standardizers) {
  const Graph& graph = *plan.graph;
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  std::optional<FeatureTracer> tracer;
  std::vector<InputFeature> found;
  for (const Standardizer& layer : standardizers) {
    const Node& node = graph.nodes()[layer.node];
    const ValueId input = node.inputs[0];
    if (std::ranges::count(graph.states(), input, &State::current) > 0 ||
        (layer.port && plan.inputs[*layer.port].whole))
      continue;
    constexpr int64_t kMostFeatures = 1 << 20;
    if (std::ssize(found) + graph.size(input) > kMostFeatures)
      return Invalid("it can guard at most %d values", kMostFeatures);
    if (!layer.port && !tracer) RETURN_IF_ERROR(tracer.emplace(plan).Run(*cpu));
    for (uint32_t i = 0; i < graph.size(input); ++i) {
      std::optional<InputFeature> feature =
          layer.port ? InputFeature{.port = static_cast<uint32_t>(*layer.port),
                                    .element = i}
                     : tracer->Trace(input, graph.size(input), i);
      if (!feature) continue;
      feature->node = layer.node;
      feature->feature = i % node.parameter(Standardize::kMean).size();
      found.push_back(*feature);
    }
  }
  return found;
}

}  // namespace reflexd
