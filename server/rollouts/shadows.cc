#include "server/rollouts/shadows.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/status.h"

namespace reflexd {
namespace {

constexpr uint32_t kShadowFormat = 1;

// Sums of differences, for one element of the action or for all.
struct DifferenceSums {
  double absolute = 0;
  double squared = 0;
  double largest = 0;

  void Add(const stored::ShadowTally& tally, int element) {
    absolute += tally.absolute(element);
    squared += tally.squared(element);
    largest = std::max(largest, tally.largest(element));
  }

  void Write(double count, api::ShadowReport::Difference& difference) const {
    difference.set_mean_absolute(absolute / count);
    difference.set_root_mean_square(std::sqrt(squared / count));
    difference.set_largest(largest);
  }
};

void WriteReport(const std::map<uint64_t, stored::ShadowTally>& tallies,
                 int size, api::ShadowReport& report) {
  std::vector<DifferenceSums> elements(size);
  DifferenceSums all;
  for (const auto& [runner, tally] : tallies) {
    report.set_steps(report.steps() + tally.steps());
    report.set_skipped_steps(report.skipped_steps() + tally.skipped_steps());
    report.set_failed_steps(report.failed_steps() + tally.failed_steps());
    report.set_guard_violations(report.guard_violations() +
                                tally.guard_violations());
    const double largest_before = all.largest;
    for (int i = 0; i < size; ++i) {
      elements[i].Add(tally, i);
      all.Add(tally, i);
    }
    if (all.largest == largest_before) continue;
    report.set_largest_session(tally.largest_session());
    report.set_largest_step(tally.largest_step());
  }
  if (report.steps() == 0) return;
  const auto steps = static_cast<double>(report.steps());
  all.Write(steps * size, *report.mutable_difference());
  for (const DifferenceSums& element : elements)
    element.Write(steps, *report.add_elements());
}

void CollectShadow(const std::string& model, const stored::ShadowTally& tally,
                   MetricSink& sink) {
  for (const auto& [result, steps] : {std::pair{"compared", tally.steps()},
                                      {"skipped", tally.skipped_steps()},
                                      {"failed", tally.failed_steps()}}) {
    sink.AddCounter("reflexd_shadow_steps_total",
                    "Live steps that were offered to the shadow.",
                    {{"model", model}, {"result", result}},
                    static_cast<int64_t>(steps));
  }
  sink.AddSum("reflexd_shadow_difference_total",
              "The mean absolute difference of each compared action, summed.",
              {{"model", model}},
              std::reduce(tally.absolute().begin(), tally.absolute().end()) /
                  std::max(1, tally.absolute_size()));
}

}  // namespace

Shadows::Shadows(Dispatcher& dispatcher, Duration session_ttl)
    : dispatcher_(dispatcher), session_ttl_(session_ttl) {}

void Shadows::CatchUp() {
  const MutexLock running_lock(running_mutex_);
  std::map<std::string, Running> earlier = std::exchange(running_, {});
  for (const auto& stepper : dispatcher_.List()) {
    const std::string& name = stepper->model().name();
    Running running = std::move(earlier[name]);
    stepper->shadow_feed().Take(running.steps);
    if (running.steps.target.version == nullptr) continue;
    CatchUp(*stepper, running_[name] = std::move(running));
  }
  const MutexLock lock(mutex_);
  for (const auto& [name, unused] : earlier) {
    if (!running_.contains(name)) published_.erase(name);
  }
}

void Shadows::CatchUp(Stepper& stepper, Running& running) {
  const ShadowTarget& target = running.steps.target;
  if (running.runner == nullptr || running.runner->target() != target)
    running.runner = std::make_unique<ShadowRunner>(target);
  const TimePoint now = Clock().Now();
  if (now >= running.next_sweep) {
    running.runner->ForgetIdleSince(now - session_ttl_);
    running.next_sweep = now + session_ttl_ / 4;
  }
  if (running.steps.steps.empty()) return;
  const auto guards = stepper.model().snapshot()->GuardsOf(*target.version);
  running.runner->Run(running.steps, guards.ok() ? guards->get() : nullptr,
                      now);
  const MutexLock lock(mutex_);
  published_[stepper.model().name()] = {running.runner->tally()};
}

void Shadows::Collect(MetricSink& sink) const {
  const auto steppers = dispatcher_.List();
  const MutexLock lock(mutex_);
  for (const auto& stepper : steppers) {
    const auto found = published_.find(stepper->model().name());
    CollectShadow(stepper->model().name(),
                  found == published_.end()
                      ? stored::ShadowTally::default_instance()
                      : found->second.tally,
                  sink);
  }
}

StreamBounds Shadows::BoundsOf(const api::ModelSettings& /*settings*/) const {
  return {.max_bytes = int64_t{8} << 20, .max_age = std::chrono::days(30)};
}

void Shadows::Flush(Stepper& stepper, const Write& write) {
  const int64_t now = UnixNanos();
  LogBlock block{{kShadowFormat, now, now, /*records=*/1}};
  {
    const MutexLock lock(mutex_);
    const auto found = published_.find(stepper.model().name());
    if (found == published_.end() || std::exchange(found->second.written, true))
      return;
    block.summary.keys = {static_cast<uint32_t>(found->second.tally.serial())};
    block.bytes = found->second.tally.SerializeAsString();
  }
  write(block);
}

absl::Status Shadows::Report(ExperienceLog& log, const std::string& model,
                             api::ShadowReport& report) {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(model));
  const ShadowTarget target = stepper->shadow_feed().target();
  if (target.version == nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "model '%s' has no shadow; name a version to start one", model));
  }
  CatchUp();
  RETURN_IF_ERROR(log.Barrier());

  const auto size =
      static_cast<int>(target.version->plan().outputs[target.action_port].size);
  std::map<uint64_t, stored::ShadowTally> latest;
  const auto keep = [&](const stored::ShadowTally& tally) {
    if (tally.serial() == target.serial &&
        tally.action_port() == target.action_port &&
        tally.absolute_size() == size && tally.squared_size() == size &&
        tally.largest_size() == size)
      latest[tally.runner()] = tally;
  };
  const auto visit = [&](const LogBlock& block) {
    RETURN_IF_ERROR(
        CheckRecordFormat(block.summary, kShadowFormat, "a shadow's totals"));
    stored::ShadowTally tally;
    if (tally.ParseFromString(block.bytes)) keep(tally);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(log.Read(model, stream(),
                           {.keys = {static_cast<uint32_t>(target.serial)}},
                           visit)
                      .status());
  {
    // This server's own totals need no disk, which may be full.
    const MutexLock lock(mutex_);
    if (const auto own = published_.find(model); own != published_.end())
      keep(own->second.tally);
  }
  report.set_version(target.version->number());
  WriteReport(latest, size, report);
  return absl::OkStatus();
}

}  // namespace reflexd
