#pragma once

#include "core/graph/graph.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

class Probe;

struct AnalyzedGraph {
  const Graph* graph = nullptr;  // Null for a baseline that was not asked for.
  const Probe* probe = nullptr;  // Null if it has not run.
  // For each of the probe's rows; 0 masks it. Empty if all count.
  absl::Span<const float> weights;

  // `values` of the probe for `value`, without the masked rows.
  std::vector<float> Unmasked(ValueId value,
                              absl::Span<const float> values) const;
};

// Fills in the `layers` of the response.
absl::Status ReportLayers(const api::AnalyzeModelRequest& request,
                          const AnalyzedGraph& subject,
                          const AnalyzedGraph& baseline,
                          api::AnalyzeModelResponse& response);

}  // namespace reflexd
