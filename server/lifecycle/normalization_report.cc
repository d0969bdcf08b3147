#include "server/lifecycle/normalization_report.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cpu/cpu_backend.h"
#include "core/train/probe.h"
#include "server/lifecycle/revisions.h"

namespace reflexd {
namespace {

// Finding what enters a layer further in must not hold up a reply for long.
constexpr int64_t kMaxDriftProbeBytes = int64_t{128} << 20;
constexpr int64_t kMaxDriftProbeWork = int64_t{1} << 32;

// What enters the layer for these observations, repeats included.
absl::StatusOr<std::vector<float>> InputsOfLayer(const Graph& graph,
                                                 const Standardizer& layer,
                                                 const Observations& recent) {
  if (layer.port) return recent.ports[*layer.port];
  std::vector<Tensor> inputs;
  for (const std::vector<float>& values : recent.ports) {
    inputs.push_back({{recent.steps, recent.sequences()}, values});
  }
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  ASSIGN_OR_RETURN(const auto probe,
                   Probe::Run(*cpu, graph, inputs,
                              {.max_bytes = kMaxDriftProbeBytes,
                               .max_work = kMaxDriftProbeWork}));
  const ValueId input = graph.nodes()[layer.node].inputs[0];
  // A probe keeps the results of layers, which a state is not.
  if (std::ranges::count(graph.states(), input, &State::current) > 0)
    return absl::FailedPreconditionError("it reads a state");
  const absl::Span<const float> values = probe->values(input);
  return std::vector<float>(values.begin(), values.end());
}

void DescribeRecent(const Graph& graph, const Standardizer& layer,
                    const Observations& recent, api::Normalization& message) {
  const auto values = InputsOfLayer(graph, layer, recent);
  if (!values.ok()) {
    message.add_notices(absl::StrCat(
        "Its drift cannot be measured: ", values.status().message(), "."));
    return;
  }
  const Statistics statistics = Statistics::Of(graph.nodes()[layer.node]);
  const size_t features = statistics.mean.size();
  const int64_t row_size = graph.size(graph.nodes()[layer.node].inputs[0]);
  struct Tally {
    double count = 0;
    double sum = 0;
  };
  std::vector<Tally> usual(features);
  std::vector<Tally> outlying(features);
  for (int64_t at = 0; at < std::ssize(*values); ++at) {
    if (!recent.IsReal(at / row_size)) continue;
    const size_t i = at % features;
    const float value = (*values)[at];
    Tally& tally = (statistics.IsOutlier(i, value) ? outlying : usual)[i];
    ++tally.count;
    tally.sum += statistics.Deviation(i, value);
  }
  message.set_recent_rows(recent.rows());
  for (size_t i = 0; i < features; ++i) {
    const double count = usual[i].count + outlying[i].count;
    const bool rare = outlying[i].count <= kRareOutlierShare * count;
    message.add_drift(
        static_cast<float>(rare ? usual[i].sum / usual[i].count
                                : (usual[i].sum + outlying[i].sum) / count));
    message.add_outliers(static_cast<uint64_t>(outlying[i].count));
  }
}

}  // namespace

void DescribeStatistics(const KeptVersion& kept, const Graph& graph,
                        const Standardizer& layer,
                        api::Normalization& message) {
  const Statistics statistics = StatisticsOf(kept, graph, layer.node);
  for (size_t i = 0; i < statistics.mean.size(); ++i) {
    message.add_mean(statistics.mean[i]);
    message.add_stddev(static_cast<float>(statistics.Divisor(i)));
  }
  message.set_version(kept.loaded->number());
  message.set_layer(graph.nodes()[layer.node].name);
  if (layer.port) message.set_input(graph.inputs()[*layer.port].name);
  const ElementNames& names = kept.loaded->FeatureNames(layer.node);
  message.mutable_feature_names()->Assign(names.begin(), names.end());
  message.set_count(statistics.running.rows);
  message.set_batches(statistics.running.batches);
  message.set_epsilon(statistics.epsilon.of_stddev);
  message.set_variance_epsilon(statistics.epsilon.of_variance);
  message.set_frozen(kept.record.frozen());
  if (kept.record.rolled_back()) {
    message.add_notices(
        "Since the rollback, nothing is applied automatically. An update, or "
        "setting apply-every-rows, ends that.");
  }

  if (const auto gathered = kept.loaded->gatherer().Peek(layer.node);
      gathered && gathered->exact.count > 0) {
    api::Moments& moments = *message.mutable_gathered();
    moments.set_count(gathered->exact.count);
    for (size_t i = 0; i < statistics.mean.size(); ++i) {
      moments.add_mean(gathered->exact.mean[i]);
      moments.add_variance(gathered->exact.Variance(i));
    }
  }

  std::vector<bool> floored;
  for (size_t i = 0; i < statistics.running.stddev.size(); ++i) {
    floored.push_back(statistics.Stddev(i) < statistics.epsilon.Floor(i));
  }
  if (std::ranges::count(floored, true) == 0) return;
  message.add_notices(absl::StrFormat(
      "The stddev of %s stays at the layer's min_divisor, which stands for its "
      "trainer's epsilon.",
      FeaturesText(floored, names)));
}

void DescribeObservations(const KeptVersion& kept, const Graph& graph,
                          const Standardizer& layer,
                          api::Normalization& message) {
  const Observations recent = kept.loaded->sample().Read();
  if (recent.rows() > 0) DescribeRecent(graph, layer, recent, message);
  const auto gathered = kept.loaded->gatherer().Peek(layer.node);
  if (!gathered) return;
  message.mutable_outliers()->Assign(gathered->outliers.begin(),
                                     gathered->outliers.end());
  if (!gathered->hold_reason.empty()) {
    message.add_notices(absl::StrCat(
        "The last automatic update was held: ", gathered->hold_reason, "."));
  }
}

std::string FeaturesText(const std::vector<bool>& named,
                         const ElementNames& names) {
  constexpr size_t kMostNamed = 16;
  const size_t count = std::ranges::count(named, true);
  std::vector<std::string> first;
  for (size_t i = 0; i < named.size() && first.size() < kMostNamed; ++i) {
    if (named[i])
      first.push_back(names.empty() ? absl::StrCat(i) : Quote(names[i]));
  }
  return absl::StrCat(
      count == 1 ? "feature " : "features ", absl::StrJoin(first, ", "),
      count > kMostNamed ? absl::StrCat(" and ", count - kMostNamed, " more")
                         : "");
}

}  // namespace reflexd
