#include "server/lifecycle/automatic_normalization.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/bounded_update.h"
#include "server/lifecycle/normalization_report.h"
#include "server/lifecycle/revisions.h"
#include "server/observe/audit.h"
#include "server/observe/log.h"

namespace reflexd {
namespace {

// Another replica, or a person, may change the statistics during a trial.
constexpr int kMaxAutomaticAttempts = 3;

auto GatheringOf(const api::ModelSettings& settings) {
  return std::tuple(settings.gather_statistics(), settings.apply_every_rows(),
                    settings.has_gather_prior_count(),
                    settings.gather_prior_count());
}

bool UpdatesItself(const api::ModelSettings& settings,
                   const KeptVersion& kept) {
  return settings.gather_statistics() && settings.apply_every_rows() > 0 &&
         !kept.record.frozen() && !kept.record.rolled_back();
}

absl::Status CheckHasPrior(const api::ModelSettings& settings,
                           const Node& layer) {
  if (settings.has_gather_prior_count() ||
      !Statistics::Of(layer).NeedPriorCount(UpdateRule::kPooled)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "apply-every-rows needs to know how many rows the statistics of layer %s "
      "came from, and its checkpoint does not say; give that as "
      "gather-prior-count, such as 1e6",
      Quote(layer.name)));
}

// One automatic update of one layer, from rows that have been taken for it.
class AutomaticUpdate {
 public:
  AutomaticUpdate(const std::string& model, const Version& version, size_t node,
                  const RobustMoments& batch)
      : model_(model),
        version_(version),
        node_(node),
        layer_(version.graph().nodes()[node].name),
        batch_(batch) {}

  // The trial comes before the change, so that no person waits for it. ABORTED
  // if it was outdated by then.
  absl::Status Attempt(Catalog& catalog) {
    ASSIGN_OR_RETURN(const auto state, catalog.Find(model_));
    ASSIGN_OR_RETURN(const KeptVersion* tried, state->Find(version_.number()));
    const api::ModelSettings& settings = state->record.settings();
    const auto outdated = absl::AbortedError("the model changed meanwhile");
    if (!UpdatesItself(settings, *tried)) return outdated;
    ASSIGN_OR_RETURN(const BoundedUpdate update, Propose(settings, *tried));

    const ActingAs author({.action = "apply-every-rows"});
    api::Normalization unused;
    RETURN_IF_ERROR(catalog.Change(model_, {}, unused, [&](Edit& edit) {
      ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(version_.number()));
      if (kept->record.frozen() ||
          kept->record.revision() != tried->record.revision() ||
          GatheringOf(edit.state.record.settings()) != GatheringOf(settings)) {
        return outdated;
      }
      Commit(update, settings, *kept, edit);
      return absl::OkStatus();
    }));
    Log(LogLevel::kInfo, "normalization_applied",
        {{"model", model_},
         {"version", version_.number()},
         {"layer", layer_},
         {"action_shift", absl::StrCat(update.shift.relative())},
         {"total_shift", absl::StrCat(update.total_shift.relative())}});
    return absl::OkStatus();
  }

 private:
  bool HasApplied(double prior_count, const stored::Version& record) const {
    return record.applied_prior_count() == prior_count &&
           std::ranges::count(record.applied_prior_layers(), layer_) > 0;
  }

  absl::StatusOr<BoundedUpdate> Propose(const api::ModelSettings& settings,
                                        const KeptVersion& kept) const {
    const Graph& graph = kept.revision->graph;
    RETURN_IF_ERROR(CheckHasPrior(settings, graph.nodes()[node_]));
    if (std::ranges::count(batch_.unreliable, false) == 0) {
      return absl::FailedPreconditionError(
          "every feature has many outliers; check the sensors, or update the "
          "statistics yourself");
    }
    Statistics present = StatisticsOf(kept, graph, node_);
    std::optional<double> prior;
    if (settings.has_gather_prior_count())
      prior = settings.gather_prior_count();
    if (prior && !HasApplied(*prior, kept.record))
      present.Reweigh(UpdateRule::kPooled, *prior);
    ASSIGN_OR_RETURN(
        const Statistics target,
        UpdateStatistics(present, batch_.moments, UpdateRule::kPooled, prior));
    // That record is empty while the revision in force is the chosen one.
    ASSIGN_OR_RETURN(const Graph chosen,
                     WithStatistics(graph, kept.record.chosen_statistics()));
    return BoundUpdate(kept, node_, chosen, target, batch_.unreliable);
  }

  void Commit(const BoundedUpdate& update, const api::ModelSettings& settings,
              KeptVersion& kept, Edit& edit) const {
    stored::Version& record = kept.record;
    stored::Revision chosen = record.has_chosen_statistics()
                                  ? record.chosen_statistics()
                                  : RecordOfStatistics(kept.revision->graph);
    Revise(update.graph, update.shift, kept, edit);
    *record.mutable_chosen_statistics() = std::move(chosen);
    *record.mutable_automatic_shift() = update.total_shift;

    const double prior = settings.gather_prior_count();
    if (!settings.has_gather_prior_count() || HasApplied(prior, record)) return;
    if (record.applied_prior_count() != prior)
      record.clear_applied_prior_layers();
    record.set_applied_prior_count(prior);
    record.add_applied_prior_layers(layer_);
  }

  const std::string& model_;
  const Version& version_;
  const size_t node_;
  const std::string& layer_;
  const RobustMoments& batch_;
};

absl::Status ApplyToLayer(Catalog& catalog, const std::string& model,
                          Version& version, size_t node) {
  Gatherer& gatherer = version.gatherer();
  const std::optional<Gatherer::Taken> taken = gatherer.Take(node);
  if (!taken) return absl::OkStatus();
  absl::Status status = absl::AbortedError("a person took the rows");
  for (int attempt = 0; taken->robust && absl::IsAborted(status) &&
                        attempt < kMaxAutomaticAttempts;
       ++attempt) {
    status =
        AutomaticUpdate(model, version, node, *taken->robust).Attempt(catalog);
  }
  // A person can still apply what was not.
  if (!status.ok()) gatherer.PutBack(node, taken->exact);
  if (absl::IsAborted(status)) return absl::OkStatus();
  if (!status.ok() && !absl::IsFailedPrecondition(status)) return status;

  std::string reason(status.message());
  const std::vector<bool>& unreliable = taken->robust->unreliable;
  if (status.ok() && std::ranges::count(unreliable, true) > 0) {
    reason = absl::StrCat("only for ",
                          FeaturesText(unreliable, version.FeatureNames(node)),
                          ", with many outliers; check the sensors");
  }
  if (gatherer.SetHoldReason(node, reason) && !reason.empty()) {
    Log(LogLevel::kWarning, "normalization_held",
        {{"model", model},
         {"version", version.number()},
         {"layer", version.graph().nodes()[node].name},
         {"reason", reason}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCanGather(const api::ModelSettings& settings,
                            const KeptVersion& kept) {
  if (!settings.gather_statistics()) return absl::OkStatus();
  RETURN_IF_ERROR(Within("gather-statistics and apply-every-rows must be off",
                         CheckHasStatistics(*kept.loaded)));
  const std::vector<size_t>& nodes = kept.loaded->gatherer().nodes();
  if (nodes.empty()) {
    return absl::FailedPreconditionError(
        "gather-statistics needs a standardize layer that reads an input "
        "directly, and this version has none; update it from samples instead");
  }
  if (settings.apply_every_rows() == 0) return absl::OkStatus();
  if (kept.loaded->sample().capacity() < 2) {
    return absl::FailedPreconditionError(
        "apply-every-rows tries each update on recent steps, and this "
        "version's are too large to keep; update the statistics yourself");
  }
  for (const size_t node : nodes) {
    RETURN_IF_ERROR(
        CheckHasPrior(settings, kept.revision->graph.nodes()[node]));
  }
  return absl::OkStatus();
}

absl::Status AdmitGatheringChange(const api::ModelSettings& before,
                                  const api::ModelSettings& changes,
                                  api::ModelSettings& settings,
                                  const KeptVersion& kept) {
  const bool updates = changes.apply_every_rows() > 0;
  if (updates) {
    if (!settings.has_gather_statistics()) settings.set_gather_statistics(true);
    if (!settings.gather_statistics()) {
      return absl::FailedPreconditionError(
          "apply-every-rows has nothing to apply while gathering is off; set "
          "gather-statistics=true with it");
    }
  }
  // Turning something off is always allowed.
  if (!updates && before.gather_statistics()) return absl::OkStatus();
  return CheckCanGather(settings, kept);
}

absl::Status ApplyGathered(Catalog& catalog, const ModelState& state) {
  const api::ModelSettings& settings = state.record.settings();
  absl::Status status;
  for (const auto& [number, kept] : state.versions) {
    if (!UpdatesItself(settings, *kept)) continue;
    Version& version = *kept->loaded;
    for (const size_t node : version.gatherer().nodes()) {
      const auto gathered = version.gatherer().Peek(node);
      if (gathered && gathered->fleet_rows >=
                          static_cast<double>(settings.apply_every_rows())) {
        status.Update(ApplyToLayer(catalog, state.name, version, node));
      }
    }
  }
  return status;
}

}  // namespace reflexd
