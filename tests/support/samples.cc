#include "tests/support/samples.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/plan/reference.h"
#include "core/plan/sequence.h"

namespace reflexd {
namespace {

constexpr int64_t kSessions = 4000;
constexpr double kStandardErrors = 5;

Samples RunSessions(std::shared_ptr<const Plan> plan,
                    const std::vector<float>& input, int64_t rows) {
  Tensor inputs{plan->graph->shape(plan->graph->inputs()[0].value)};
  inputs.shape.insert(inputs.shape.begin(), {1, rows});
  for (int64_t row = 0; row < rows; ++row)
    inputs.values.insert(inputs.values.end(), input.begin(), input.end());
  const std::unique_ptr<Backend> backend = NewReferenceBackend();
  const auto executable = Must(backend->Compile(std::move(plan), {}));
  Samples samples;
  for (const Tensor& output : Must(RunSequences(*executable, {inputs}))) {
    const size_t first = samples.size();
    const size_t size = output.values.size() / rows;
    samples.resize(first + size);
    for (size_t i = 0; i < output.values.size(); ++i)
      samples[first + i % size].push_back(output.values[i]);
  }
  return samples;
}

double CountOf(absl::Span<const float> values) {
  return static_cast<double>(values.size());
}

double MeanOf(absl::Span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / CountOf(values);
}

double CovarianceOf(absl::Span<const float> a, absl::Span<const float> b) {
  const double mean_a = MeanOf(a);
  const double mean_b = MeanOf(b);
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i)
    sum += (a[i] - mean_a) * (b[i] - mean_b);
  return sum / CountOf(a);
}

}  // namespace

Samples SamplesOf(const Graph& graph, const std::vector<float>& input,
                  Acting acting) {
  return RunSessions(Must(MakePlan(graph, acting)), input, kSessions);
}

std::vector<float> PlainResultOf(const Graph& graph,
                                 const std::vector<float>& input) {
  const std::shared_ptr<const Plan> plan = Must(MakePlan(graph));
  if (plan->draws) Must(Invalid("a plain step draws"));
  std::vector<float> result;
  for (const std::vector<float>& values : RunSessions(plan, input, 1))
    result.push_back(values[0]);
  return result;
}

std::vector<float> Unsquashed(std::vector<float> values) {
  for (float& value : values) value = std::atanh(value);
  return values;
}

testing::AssertionResult HasMoments(absl::Span<const float> values, double mean,
                                    double stddev) {
  const double margin = kStandardErrors * stddev / std::sqrt(CountOf(values));
  const double spread = std::sqrt(CovarianceOf(values, values));
  return testing::AssertionResult(std::abs(MeanOf(values) - mean) <= margin &&
                                  std::abs(spread - stddev) <= margin)
         << "the mean is " << MeanOf(values) << " and the stddev " << spread;
}

testing::AssertionResult HasFrequencies(absl::Span<const float> values,
                                        const std::vector<double>& chances) {
  for (size_t i = 0; i < chances.size(); ++i) {
    const double share =
        static_cast<double>(std::ranges::count(values, static_cast<float>(i))) /
        CountOf(values);
    const double error =
        std::sqrt(chances[i] * (1 - chances[i]) / CountOf(values));
    if (std::abs(share - chances[i]) > kStandardErrors * error)
      return testing::AssertionFailure() << i << " has a share of " << share;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult AreUncorrelated(absl::Span<const float> a,
                                         absl::Span<const float> b) {
  const double correlation =
      CovarianceOf(a, b) / std::sqrt(CovarianceOf(a, a) * CovarianceOf(b, b));
  return testing::AssertionResult(std::abs(correlation) <=
                                  kStandardErrors / std::sqrt(CountOf(a)))
         << "their correlation is " << correlation;
}

}  // namespace reflexd
