#pragma once

// How a version's statistics are found, stored and read back.

#include "server/lifecycle/catalog.h"

namespace reflexd {

// Refuses a version that has no statistics, and says why.
absl::Status CheckHasStatistics(const Version& version);

// An empty `layer` finds the only one.
absl::StatusOr<Standardizer> FindStandardizer(const Version& version,
                                              const std::string& layer);

// Those of node `node` of `graph`, which is one of the version's revisions.
Statistics StatisticsOf(const KeptVersion& kept, const Graph& graph,
                        size_t node);

// The statistics of all of a graph's Standardize layers, and `graph` with them.
stored::Revision RecordOfStatistics(const Graph& graph);
absl::StatusOr<Graph> WithStatistics(Graph graph,
                                     const stored::Revision& record);

// Makes the statistics of `graph` the version's next revision, as one that a
// person chose.
void Revise(Graph graph, const api::ActionShift& shift, KeptVersion& kept,
            Edit& edit);

// The version's graph with the statistics of one of its revisions.
absl::StatusOr<Graph> ReadRevision(Store& store, const std::string& model,
                                   const Version& version, uint64_t revision);

}  // namespace reflexd
