#include "server/lifecycle/action_trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/give_way.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/plan/sequence.h"

namespace reflexd {
namespace {

// An element that hardly varies is measured against this share of its port's
// spread, or its rounding errors would count as a large shift.
constexpr double kLeastSpreadShare = 0.1;

void ReplaceOutliers(const Statistics& statistics, double outlier_share,
                     std::vector<float>& values) {
  const size_t features = statistics.mean.size();
  std::vector<double> counts(features);
  const size_t rows = values.size() / features;
  for (size_t row = 0; row < rows; ++row) {
    GiveWay();
    for (size_t i = 0; i < features; ++i)
      counts[i] += statistics.IsOutlier(i, values[row * features + i]) ? 1 : 0;
  }
  for (size_t i = 0; i < features; ++i) {
    if (counts[i] == 0 || counts[i] > outlier_share * static_cast<double>(rows))
      continue;
    GiveWay();
    for (size_t at = i; at < values.size(); at += features) {
      if (statistics.IsOutlier(i, values[at])) values[at] = statistics.mean[i];
    }
  }
}

}  // namespace

Observations RecentObservations(const Version& version, const Graph& graph,
                                double outlier_share) {
  Observations recent = version.sample().Read();
  for (const auto& [node, port] : version.standardizers()) {
    if (!port) continue;
    ReplaceOutliers(Statistics::Of(graph.nodes()[node]), outlier_share,
                    recent.ports[*port]);
  }
  return recent;
}

Observations DrawnObservations(const Version& version, const Graph& graph,
                               const Observations& recent) {
  const int64_t sequences = version.sample().capacity();
  Observations drawn{recent.steps,
                     std::vector<int64_t>(sequences, recent.steps)};
  for (const PlannedPort& port : version.plan().inputs) {
    const std::vector<float>& real = recent.ports[drawn.ports.size()];
    std::vector<float>& values = drawn.ports.emplace_back();
    for (int64_t row = 0; row < drawn.steps * sequences; ++row) {
      const int64_t source = row / sequences * recent.sequences() +
                             row % sequences % recent.sequences();
      const float* from = &real[source * port.size];
      values.insert(values.end(), from, from + port.size);
    }
  }
  Random random(0);
  for (const auto& [node, port] : version.standardizers()) {
    if (!port) continue;
    const Statistics statistics = Statistics::Of(graph.nodes()[node]);
    const PlannedPort& range = version.plan().inputs[*port];
    std::vector<float>& values = drawn.ports[*port];
    for (size_t at = 0; at < values.size(); ++at) {
      const size_t i = at % statistics.mean.size();
      const auto value = static_cast<float>(
          statistics.mean[i] + statistics.Stddev(i) * random.Normal());
      values[at] = range.whole ? std::clamp(std::round(value), range.lowest,
                                            range.highest)
                               : value;
    }
  }
  return drawn;
}

absl::StatusOr<TriedActions> TriedActions::Run(
    Version& version, const Graph& graph, const Observations& observations) {
  TriedActions tried;
  tried.rows_ = observations.rows();
  if (tried.rows_ == 0) return tried;
  const int64_t padded_rows = observations.steps * observations.sequences();
  const std::vector<InputValues> inputs(observations.ports.begin(),
                                        observations.ports.end());
  for (const Port& port : graph.outputs()) {
    const int64_t size = graph.size(port.value);
    tried.outputs_.push_back(
        {port.name, size, std::vector<float>(padded_rows * size)});
  }
  std::vector<float*> outputs;
  for (Output& output : tried.outputs_) outputs.push_back(output.values.data());

  const Normalizers normalizers = Normalizers::Of(graph);
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version.evaluation_lanes().Acquire());
  const absl::Status status = RunSequences(version.executable(), *lane,
                                           {.steps = observations.steps,
                                            .rows = observations.sequences(),
                                            .inputs = inputs,
                                            .outputs = outputs,
                                            .normalizers = &normalizers});
  tried.finite_ = status.ok();
  if (!status.ok() && !absl::IsOutOfRange(status)) return status;

  for (Output& output : tried.outputs_) {
    std::vector<float> real;
    for (int64_t row = 0; row < padded_rows; ++row) {
      const float* from = &output.values[row * output.size];
      if (observations.IsReal(row))
        real.insert(real.end(), from, from + output.size);
    }
    output.values = std::move(real);
  }
  return tried;
}

reflex::v1::ActionShift TriedActions::ShiftTo(const TriedActions& after) const {
  reflex::v1::ActionShift shift;
  if (rows_ == 0 || !finite_) return shift;
  shift.set_rows(rows_);
  shift.set_output(outputs_[0].name);
  if (!after.finite_) {
    shift.set_relative(INFINITY);
    shift.set_largest(INFINITY);
    return shift;
  }
  for (size_t port = 0; port < outputs_.size(); ++port) {
    const auto& [name, size, values] = outputs_[port];
    Moments spread(size);
    spread.Add(values);
    std::vector<double> moved(size);
    double largest = 0;
    for (size_t at = 0; at < values.size(); ++at) {
      const double change =
          double{after.outputs_[port].values[at]} - values[at];
      moved[at % size] += change * change;
      largest = std::max(largest, std::abs(change));
    }
    const double least =
        kLeastSpreadShare * kLeastSpreadShare *
        std::accumulate(spread.squares.begin(), spread.squares.end(), 0.0) /
        static_cast<double>(size);
    for (int64_t i = 0; i < size; ++i) {
      if (moved[i] == 0) continue;
      const double relative =
          std::sqrt(moved[i] / std::max(spread.squares[i], least));
      if (relative <= shift.relative()) continue;
      shift.set_relative(relative);
      shift.set_output(name);
      shift.set_largest(largest);
    }
  }
  return shift;
}

reflex::v1::ActionShift TryOnRecentSteps(Version& version, const Graph& before,
                                         const Graph& after) {
  const Observations recent =
      RecentObservations(version, before, kRareOutlierShare);
  const auto old_actions = TriedActions::Run(version, before, recent);
  const auto new_actions = TriedActions::Run(version, after, recent);
  if (!old_actions.ok() || !new_actions.ok()) return {};
  return old_actions->ShiftTo(*new_actions);
}

}  // namespace reflexd
