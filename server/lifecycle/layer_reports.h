#pragma once

#include "core/graph/graph.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

class Probe;

struct AnalyzedGraph {
  const Graph* graph = nullptr;  // Null for a baseline that was not asked for.
  const Probe* probe = nullptr;  // Null if it has not run.
};

// Fills in the `layers` of the response.
absl::Status ReportLayers(const api::AnalyzeModelRequest& request,
                          const AnalyzedGraph& subject,
                          const AnalyzedGraph& baseline,
                          api::AnalyzeModelResponse& response);

}  // namespace reflexd
