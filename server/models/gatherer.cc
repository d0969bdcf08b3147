#include "server/models/gatherer.h"

#include <algorithm>
#include <utility>

namespace reflexd {

Gatherer::Gatherer(const Graph& graph,
                   absl::Span<const Standardizer> standardizers) {
  for (const auto& [node, port] : standardizers) {
    if (!port) continue;
    nodes_.push_back(node);
    features_ += graph.nodes()[node].parameter(Standardize::kMean).size();
    watches_.push_back({node, *port, graph.size(graph.inputs()[*port].value),
                        Statistics::Of(graph.nodes()[node])});
  }
}

void Gatherer::set_on(bool on) {
  const MutexLock lock(mutex_);
  if (on_.exchange(on) == on) return;
  for (Watch& watch : watches_) {
    const size_t features = on ? watch.statistics.mean.size() : 0;
    watch.summary = {.exact = Moments(features),
                     .outliers = std::vector<uint64_t>(features)};
    watch.fleet = on ? FleetMoments(features, features_) : FleetMoments();
  }
}

void Gatherer::JudgeBy(const Graph& graph) {
  const MutexLock lock(mutex_);
  for (Watch& watch : watches_)
    watch.statistics = Statistics::Of(graph.nodes()[watch.node]);
}

void Gatherer::Add(absl::Span<const InputValues> ports, int64_t row,
                   uint64_t robot) {
  const MutexLock lock(mutex_);
  if (!on()) return;
  for (Watch& watch : watches_) {
    const absl::Span<const float> values =
        ports[watch.port].row(row, watch.row_size).AsFloats(widened_);
    watch.summary.exact.Add(values);
    watch.fleet.Add(values, robot, watch.statistics,
                    absl::MakeSpan(watch.summary.outliers));
  }
}

Gatherer::Watch* Gatherer::Find(size_t node) const {
  const auto watch = std::ranges::find(watches_, node, &Watch::node);
  return on() && watch != watches_.end() ? &*watch : nullptr;
}

std::optional<Gatherer::Summary> Gatherer::Peek(size_t node) const {
  const MutexLock lock(mutex_);
  const Watch* watch = Find(node);
  if (watch == nullptr) return std::nullopt;
  Summary summary = watch->summary;
  summary.fleet_rows = watch->fleet.rows();
  return summary;
}

std::optional<Gatherer::Taken> Gatherer::Take(size_t node) {
  Statistics statistics;
  {
    const MutexLock lock(mutex_);
    const Watch* watch = Find(node);
    if (watch == nullptr) return std::nullopt;
    statistics = watch->statistics;
  }
  // Steps wait only for the swap, and not for making or combining the sums.
  Taken taken{Moments(statistics.mean.size())};
  FleetMoments fleet(statistics.mean.size(), features_);
  {
    const MutexLock lock(mutex_);
    Watch* watch = Find(node);
    if (watch == nullptr) return std::nullopt;
    std::swap(taken.exact, watch->summary.exact);
    std::swap(fleet, watch->fleet);
  }
  if (fleet.rows() > 0) taken.robust = fleet.Combine(statistics);
  return taken;
}

void Gatherer::PutBack(size_t node, const Moments& exact) {
  const MutexLock lock(mutex_);
  if (Watch* watch = Find(node)) watch->summary.exact.Merge(exact);
}

bool Gatherer::SetHoldReason(size_t node, const std::string& reason) {
  const MutexLock lock(mutex_);
  Watch* watch = Find(node);
  return watch != nullptr &&
         std::exchange(watch->summary.hold_reason, reason) != reason;
}

}  // namespace reflexd
