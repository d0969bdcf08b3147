#include "server/lifecycle/bounded_update.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "server/lifecycle/action_trial.h"
#include "server/lifecycle/revisions.h"

namespace reflexd {
namespace {

// Factors by which a feature's divisor may change, whatever a trial shows. An
// input that the actions ignore today may matter in another situation.
constexpr double kMaxDivisorChange = 1.15;
constexpr double kMaxTotalDivisorChange = 2;

constexpr int kMaxStepSearches = 6;
// A shortened step aims at this share of the room that is left, since actions
// do not follow the statistics linearly.
constexpr double kStepMargin = 0.9;
// With less room than this, further updates would only fill the store.
constexpr double kLeastRoom = 0.01;

double WithinFactor(double value, double center, double factor) {
  return std::clamp(value, center / factor, center * factor);
}

// `present` moved by `share` of the way to `target`, and with its counts.
Statistics StepToward(const Statistics& present, const Statistics& chosen,
                      Statistics target, const std::vector<bool>& unreliable,
                      double share) {
  for (size_t i = 0; i < present.mean.size(); ++i) {
    double& mean = target.running.mean[i];
    double& stddev = target.running.stddev[i];
    const double own_share = unreliable[i] ? 0 : share;
    mean = std::lerp(present.Mean(i), mean, own_share);
    target.mean[i] = unreliable[i] ? present.mean[i] : static_cast<float>(mean);
    // Only a person starts to scale a feature that never varied.
    if (unreliable[i] || present.precision[i] == 0 ||
        chosen.precision[i] == 0) {
      stddev = present.Stddev(i);
      target.precision[i] = present.precision[i];
      continue;
    }
    const double old = 1 / std::abs(double{present.precision[i]});
    const double allowed =
        WithinFactor(WithinFactor(target.epsilon.Divisor(i, stddev),
                                  1 / std::abs(double{chosen.precision[i]}),
                                  kMaxTotalDivisorChange),
                     old, kMaxDivisorChange);
    const double divisor = std::lerp(old, allowed, share);
    stddev = target.epsilon.StddevOf(divisor);
    target.precision[i] =
        std::copysign(static_cast<float>(1 / divisor), present.precision[i]);
  }
  return target;
}

// Observations, with the actions that an update is held against.
struct TrialBaseline {
  Observations observations;
  TriedActions present;
  TriedActions chosen;
  double spent = 0;  // The shift from the chosen actions to the present ones.

  static absl::StatusOr<TrialBaseline> Of(const KeptVersion& kept,
                                          const Graph& chosen,
                                          Observations observations) {
    TrialBaseline base{std::move(observations)};
    ASSIGN_OR_RETURN(base.present,
                     TriedActions::Run(*kept.loaded, kept.revision->graph,
                                       base.observations));
    ASSIGN_OR_RETURN(base.chosen, TriedActions::Run(*kept.loaded, chosen,
                                                    base.observations));
    const api::ActionShift shift = base.chosen.ShiftTo(base.present);
    base.spent = shift.relative();
    if (shift.rows() > 0 && std::isfinite(shift.largest())) return base;
    return absl::FailedPreconditionError(
        "the policy's outputs are not finite in a trial, so it cannot be "
        "judged; update the statistics yourself");
  }

  // The share of a step with these shifts that would fit; 1 if all of it does.
  double ShareThatFits(double shift, double total_shift) const {
    double share = 1;
    if (shift > kMaxAutomaticShift)
      share = kStepMargin * kMaxAutomaticShift / shift;
    if (total_shift <= kMaxTotalAutomaticShift) return share;
    const double room = kMaxTotalAutomaticShift - spent;
    if (room < kLeastRoom) return 0;
    return std::min(share, kStepMargin * room / (total_shift - spent));
  }
};

}  // namespace

absl::StatusOr<BoundedUpdate> BoundUpdate(const KeptVersion& kept, size_t node,
                                          const Graph& chosen,
                                          const Statistics& target,
                                          const std::vector<bool>& unreliable) {
  Version& version = *kept.loaded;
  const Graph& graph = kept.revision->graph;
  Observations recent = RecentObservations(version, graph, /*outlier_share=*/1);
  if (recent.rows() < 2) {
    return absl::FailedPreconditionError(
        "there are too few recent steps to try it on");
  }
  // Recent steps may all be of one situation, such as standing still, or mostly
  // of one robot. So the update must also suit the inputs that training saw.
  Observations drawn = DrawnObservations(version, chosen, recent);
  std::vector<TrialBaseline> baselines;
  for (Observations* observations : {&recent, &drawn}) {
    ASSIGN_OR_RETURN(baselines.emplace_back(),
                     TrialBaseline::Of(kept, chosen, std::move(*observations)));
  }

  const Statistics present = StatisticsOf(kept, graph, node);
  const Statistics anchor = StatisticsOf(kept, chosen, node);
  double share = 1;
  for (int search = 0; search < kMaxStepSearches && share > 0; ++search) {
    const Statistics next =
        StepToward(present, anchor, target, unreliable, share);
    ASSIGN_OR_RETURN(Graph revised, next.ApplyTo(graph, node));
    BoundedUpdate update{std::move(revised)};
    double fits = 1;
    for (const TrialBaseline& base : baselines) {
      ASSIGN_OR_RETURN(
          const TriedActions actions,
          TriedActions::Run(version, update.graph, base.observations));
      const api::ActionShift shift = base.present.ShiftTo(actions);
      const api::ActionShift total = base.chosen.ShiftTo(actions);
      fits = std::min(fits,
                      base.ShareThatFits(shift.relative(), total.relative()));
      if (&base != &baselines.front()) continue;
      update.shift = shift;
      update.total_shift = total;
    }
    if (fits == 1) return update;
    share *= fits;
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "it would move the actions by over %g of their spread, or by over %g in "
      "total since a person chose the statistics; check the drift, and to go "
      "further run `reflexctl normalization update --gathered`",
      kMaxAutomaticShift, kMaxTotalAutomaticShift));
}

}  // namespace reflexd
