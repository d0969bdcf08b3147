// What a scrape shows of models and their sessions.

#include <numeric>

#include "server/sessions/dispatcher.h"

namespace reflexd {
namespace {

void CollectDrift(Version& version, const Revision& revision,
                  MetricSink::Labels labels, MetricSink& sink) {
  labels.emplace_back("layer", "");
  for (const size_t index : version.gatherer().nodes()) {
    const Node& node = revision.graph.nodes()[index];
    const auto summary = version.gatherer().Peek(index);
    if (!summary) continue;
    const Moments& gathered = summary->exact;
    labels.back().second = node.name;
    sink.AddGauge("reflexd_gathered_rows",
                  "Observations gathered and not yet applied.", labels,
                  gathered.count);
    sink.AddGauge("reflexd_normalization_drift",
                  "The largest shift of a gathered mean, in stddevs in force.",
                  labels, Drift(Statistics::Of(node), gathered));
    sink.AddCounter("reflexd_normalization_outliers_total",
                    "Gathered values that were over ten stddevs from the mean.",
                    labels,
                    std::accumulate(summary->outliers.begin(),
                                    summary->outliers.end(), uint64_t{0}));
    sink.AddGauge("reflexd_normalization_held",
                  "1 if the last automatic update was held, or a part of it.",
                  labels, summary->hold_reason.empty() ? 0 : 1);
  }
}

void CollectVersion(const ModelSnapshot& snapshot, Version& version,
                    MetricSink& sink) {
  const Placement& placement = version.placement();
  MetricSink::Labels labels = {{"model", snapshot.name},
                               {"version", std::to_string(version.number())}};
  sink.AddGauge("reflexd_version_sessions",
                "Sessions whose last step ran on this version.", labels,
                static_cast<double>(version.sessions()));
  const RevisionPtr revision = version.revision();
  sink.AddGauge("reflexd_normalization_revision", "The revision in force.",
                labels, static_cast<double>(revision->number));
  CollectDrift(version, *revision, labels, sink);
  labels.emplace_back("device", DeviceChoiceName(placement.device));
  sink.AddGauge("reflexd_version_memory_bytes",
                "Device memory held for weights, working space and state.",
                labels, static_cast<double>(version.bytes()));
  labels.emplace_back("precision", PrecisionName(placement.precision));
  labels.emplace_back("reason", placement.reason);
  sink.AddGauge("reflexd_version_info", "Where a version runs, and why.",
                labels, 1);
}

void CollectViolations(const std::string& model, const GuardCounts& counts,
                       MetricSink& sink) {
  for (const Guard guard : kGuards) {
    for (const auto& [verdict, rows] : {std::pair{"clamped", &counts.clamped},
                                        {"refused", &counts.refused}}) {
      sink.AddCounter("reflexd_guard_violations_total",
                      "Rows that broke a guard.",
                      {{"model", model},
                       {"guard", std::string(GuardName(guard))},
                       {"verdict", verdict}},
                      (*rows)[guard].value());
    }
  }
}

}  // namespace

void Dispatcher::Collect(MetricSink& sink) const {
  for (const auto& stepper : List()) {
    const std::shared_ptr<const ModelSnapshot> snapshot =
        stepper->model().snapshot();
    const MetricSink::Labels labels = {{"model", snapshot->name}};
    const StepMetrics& metrics = stepper->metrics();
    sink.AddCounter("reflexd_steps_total", "Rows that advanced a session.",
                    labels, metrics.steps.value());
    sink.AddCounter("reflexd_step_retries_total",
                    "Rows answered with their stored reply.", labels,
                    metrics.retries.value());
    sink.AddCounter("reflexd_held_steps_total",
                    "Simulators' rows that waited for a learner.", labels,
                    metrics.held.value());
    CollectViolations(snapshot->name, metrics.violations, sink);
    stepper->outcome_tally().Collect(*snapshot, sink);
    sink.AddGauge("reflexd_sessions_open", "Open sessions.", labels,
                  static_cast<double>(stepper->sessions().open()));
    sink.AddCounter("reflexd_sessions_expired_total",
                    "Sessions dropped for being idle.", labels,
                    stepper->sessions().expired());
    sink.AddHistogram("reflexd_queue_duration_seconds",
                      "How long a step request waited for its batch.", labels,
                      metrics.queue_time);
    sink.AddHistogram("reflexd_batch_rows", "Rows in a batch of steps.", labels,
                      metrics.batch_rows);
    sink.AddGauge("reflexd_active_version",
                  "The version that new sessions get.", labels,
                  static_cast<double>(snapshot->active->number()));
    for (const auto& [number, version] : snapshot->versions) {
      CollectVersion(*snapshot, *version, sink);
    }
  }
}

}  // namespace reflexd
