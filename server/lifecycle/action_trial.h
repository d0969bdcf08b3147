#pragma once

// Tries statistics on observations before they take effect.

#include <vector>

#include "reflex/v1/normalization.pb.h"
#include "server/models/version.h"

namespace reflexd {

// The version's recent observations. A glitch would drown the actions' spread,
// so an outlier under the statistics of `graph` becomes its feature's mean,
// unless more than `outlier_share` of that feature's values are outliers.
Observations RecentObservations(const Version& version, const Graph& graph,
                                double outlier_share);

// As many sequences as a full sample has. What a standardizer reads is drawn
// from the normal distribution that `graph` has for it, and the rest is taken
// from `recent`, which must have rows.
Observations DrawnObservations(const Version& version, const Graph& graph,
                               const Observations& recent);

// A version's outputs for some observations, under one set of statistics.
class TriedActions {
 public:
  // Each sequence runs from the initial state, on the version's device, and
  // moves no session. `graph` is the version's, with the statistics to try.
  static absl::StatusOr<TriedActions> Run(Version& version, const Graph& graph,
                                          const Observations& observations);

  // `after` ran on the same observations. No rows are reported if these
  // outputs are not finite, since there is then nothing to compare with.
  reflex::v1::ActionShift ShiftTo(const TriedActions& after) const;

 private:
  struct Output {
    std::string name;
    int64_t size = 0;
    std::vector<float> values;  // [rows, size].
  };

  int64_t rows_ = 0;
  bool finite_ = true;
  std::vector<Output> outputs_;
};

// How far the version's recent actions move from `before` to `after`. A failure
// of the trial gives no rows, as it must not stop what a person asks for. Slow.
reflex::v1::ActionShift TryOnRecentSteps(Version& version, const Graph& before,
                                         const Graph& after);

}  // namespace reflexd
