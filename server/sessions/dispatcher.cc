#include "server/sessions/dispatcher.h"

#include <string_view>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr size_t kNamesSuggested = 10;

void CollectDrift(Version& version, const Revision& revision,
                  MetricSink::Labels labels, MetricSink& sink) {
  labels.emplace_back("layer", "");
  for (const size_t index : version.gatherer().nodes()) {
    const Node& node = revision.graph.nodes()[index];
    const Moments gathered = *version.gatherer().Peek(index);
    labels.back().second = node.name;
    sink.AddGauge("reflexd_gathered_rows",
                  "Observations gathered and not yet applied.", labels,
                  gathered.count);
    sink.AddGauge("reflexd_normalization_drift",
                  "The largest shift of a gathered mean, in stddevs in force.",
                  labels, Drift(Statistics::Of(node), gathered));
  }
}

void CollectVersion(const Lineup& lineup, Version& version, MetricSink& sink) {
  const Placement& placement = version.placement();
  MetricSink::Labels labels = {{"model", lineup.name},
                               {"version", std::to_string(version.number())}};
  sink.AddGauge("reflexd_version_sessions",
                "Sessions whose last step ran on this version.", labels,
                static_cast<double>(version.sessions()));
  const RevisionPtr revision = version.revision();
  sink.AddGauge("reflexd_normalization_revision", "The revision in force.",
                labels, static_cast<double>(revision->number));
  if (lineup.gather_statistics) CollectDrift(version, *revision, labels, sink);
  labels.emplace_back("device", DeviceChoiceName(placement.device));
  sink.AddGauge("reflexd_version_memory_bytes",
                "Device memory held for weights, working space and state.",
                labels, static_cast<double>(version.executable().bytes()));
  labels.emplace_back("precision", PrecisionName(placement.precision));
  labels.emplace_back("reason", placement.reason);
  sink.AddGauge("reflexd_version_info", "Where a version runs, and why.",
                labels, 1);
}

}  // namespace

Dispatcher::Dispatcher(const DispatcherOptions& options, const Clock& clock)
    : clock_(clock),
      options_(options),
      quota_(options.session_limit),
      // A GPU wants two batches in flight, each waited for by a thread.
      step_workers_(std::max(options.threads, 2)),
      evaluations_(options.threads, options.max_queue_time, clock) {}

void Dispatcher::Publish(Lineup lineup) {
  if (const auto stepper = Find(lineup.name); stepper.ok()) {
    (*stepper)->recorder().SetLimit(lineup.record_rows);
    return (*stepper)->model().Publish(std::move(lineup));
  }
  const auto stepper = std::make_shared<Stepper>(
      std::move(lineup),
      StepperContext{clock_, options_.session_ttl, quota_, step_workers_,
                     stopped_, source_, options_.max_queue_time});
  const MutexLock lock(mutex_);
  steppers_[stepper->model().name()] = stepper;
}

void Dispatcher::Remove(const std::string& model) {
  decltype(steppers_)::node_type removed;  // Freed after the lock.
  const MutexLock lock(mutex_);
  removed = steppers_.extract(model);
}

void Dispatcher::Stop() {
  stopped_ = true;
  for (const auto& stepper : List()) {
    while (!stepper->idle())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

absl::StatusOr<std::shared_ptr<Stepper>> Dispatcher::Find(
    absl::string_view model) const {
  {
    const MutexLock lock(mutex_);
    const auto found =
        steppers_.find(std::string_view(model.data(), model.size()));
    if (found != steppers_.end()) return found->second;
  }
  return NoSuchModel(model);
}

absl::Status Dispatcher::NoSuchModel(absl::string_view model) const {
  const MutexLock lock(mutex_);
  std::vector<absl::string_view> names;
  for (const auto& [name, stepper] : steppers_) {
    const bool enough = names.size() == kNamesSuggested;
    names.emplace_back(enough ? absl::string_view("...") : name);
    if (enough) break;
  }
  return absl::NotFoundError(
      absl::StrFormat("no model is named %s; this server has %s", Quote(model),
                      names.empty() ? "none" : absl::StrJoin(names, ", ")));
}

std::vector<std::shared_ptr<Stepper>> Dispatcher::List() const {
  std::vector<std::shared_ptr<Stepper>> steppers;
  const MutexLock lock(mutex_);
  for (const auto& [name, stepper] : steppers_) steppers.push_back(stepper);
  return steppers;
}

void Dispatcher::Sweep() {
  for (const auto& stepper : List()) stepper->Sweep();
}

void Dispatcher::Collect(MetricSink& sink) const {
  for (const auto& stepper : List()) {
    const std::shared_ptr<const Lineup> lineup = stepper->model().lineup();
    const MetricSink::Labels labels = {{"model", lineup->name}};
    const StepMetrics& metrics = stepper->metrics();
    sink.AddCounter("reflexd_steps_total", "Rows that advanced a session.",
                    labels, metrics.steps.value());
    sink.AddCounter("reflexd_step_retries_total",
                    "Rows answered with their stored reply.", labels,
                    metrics.retries.value());
    sink.AddGauge("reflexd_sessions_open", "Open sessions.", labels,
                  static_cast<double>(stepper->open_sessions()));
    sink.AddCounter("reflexd_sessions_expired_total",
                    "Sessions dropped for being idle.", labels,
                    metrics.expired.value());
    sink.AddHistogram("reflexd_queue_duration_seconds",
                      "How long a step request waited for its batch.", labels,
                      metrics.queue_time);
    sink.AddHistogram("reflexd_batch_rows", "Rows in a batch of steps.", labels,
                      metrics.batch_rows);
    sink.AddGauge("reflexd_active_version",
                  "The version that new sessions get.", labels,
                  static_cast<double>(lineup->active->number()));
    for (const auto& [number, version] : lineup->versions) {
      CollectVersion(*lineup, *version, sink);
    }
  }
}

}  // namespace reflexd
