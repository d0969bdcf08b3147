#pragma once

// What a reply says about one layer's statistics.

#include "server/lifecycle/catalog.h"

namespace reflexd {

// `graph` is the version's, with the statistics to describe. It adds what has
// been gathered for them.
void DescribeStatistics(const KeptVersion& kept, const Graph& graph,
                        const Standardizer& layer, api::Normalization& message);

// How the observations compare with them: the drift, the outliers, and why an
// automatic update was held.
void DescribeObservations(const KeptVersion& kept, const Graph& graph,
                          const Standardizer& layer,
                          api::Normalization& message);

// "feature 3", or "features 3, 7 and 2 more": those whose entry is set.
std::string FeaturesText(const std::vector<bool>& named,
                         const ElementNames& names);

}  // namespace reflexd
