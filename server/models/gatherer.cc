#include "server/models/gatherer.h"

#include <algorithm>
#include <utility>

namespace reflexd {

Gatherer::Gatherer(const Graph& graph) {
  for (size_t i = 0; i < graph.nodes().size(); ++i) {
    const Node& node = graph.nodes()[i];
    if (node.layer->type() != Standardize::kType) continue;
    const auto port =
        std::ranges::find(graph.inputs(), node.inputs[0], &Port::value);
    if (port == graph.inputs().end()) continue;
    watches_.push_back({i, static_cast<size_t>(port - graph.inputs().begin()),
                        graph.size(port->value),
                        Moments(graph.shape(port->value).back())});
  }
}

void Gatherer::Observe(absl::Span<const float* const> ports, int64_t row) {
  const MutexLock lock(mutex_);
  for (Watch& watch : watches_) {
    watch.moments.Add(absl::MakeConstSpan(
        ports[watch.port] + row * watch.row_size, watch.row_size));
  }
}

std::vector<size_t> Gatherer::nodes() const {
  const MutexLock lock(mutex_);
  std::vector<size_t> nodes(watches_.size());
  std::ranges::transform(watches_, nodes.begin(), &Watch::node);
  return nodes;
}

std::optional<Moments> Gatherer::Peek(size_t node) const {
  const MutexLock lock(mutex_);
  const auto watch = std::ranges::find(watches_, node, &Watch::node);
  if (watch == watches_.end()) return std::nullopt;
  return watch->moments;
}

std::optional<Moments> Gatherer::Take(size_t node) {
  const MutexLock lock(mutex_);
  const auto watch = std::ranges::find(watches_, node, &Watch::node);
  if (watch == watches_.end()) return std::nullopt;
  return std::exchange(watch->moments, Moments(watch->moments.mean.size()));
}

void Gatherer::PutBack(size_t node, const Moments& moments) {
  const MutexLock lock(mutex_);
  std::ranges::find(watches_, node, &Watch::node)->moments.Merge(moments);
}

}  // namespace reflexd
