#include "server/rollouts/canary_watch.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "server/lifecycle/rollout_changes.h"
#include "server/observe/log.h"
#include "server/rollouts/verdict.h"

namespace reflexd {
namespace {

// A long history is read less often, so that watching takes a twentieth of a
// core at most.
TimePoint NextRead(TimePoint start) {
  constexpr int kRestPerRead = 20;
  const TimePoint now = Clock().Now();
  return now + std::clamp<Duration>(kRestPerRead * (now - start),
                                    std::chrono::milliseconds(250),
                                    std::chrono::seconds(20));
}

OutcomeQuery SinceCanaryWasSet(const stored::Model& record) {
  return {.canary_version = record.canary_version(),
          .canary_serial = record.canary_serial()};
}

}  // namespace

void CanaryWatch::Look() {
  std::map<std::string, Watched> earlier = std::exchange(watched_, {});
  for (const auto& state : catalog_.List()) {
    if (state->record.canary_version() == 0) continue;
    Watched& watched = watched_[state->name] = std::move(earlier[state->name]);
    const absl::Status status = Look(*state, watched);
    if (status.ok() || status.message() == watched.last_error) continue;
    watched.last_error = std::string(status.message());
    Log(LogLevel::kError, "canary_unwatched",
        {{"model", state->name}, {"error", watched.last_error}});
  }
}

absl::Status CanaryWatch::Look(const ModelState& state, Watched& watched) {
  ASSIGN_OR_RETURN(std::optional<std::string> breach,
                   CheckViolations(state, watched));
  if (!breach) {
    ASSIGN_OR_RETURN(breach, CheckReturns(state, watched));
  }
  return breach ? EndFailedCanary(catalog_, state, *breach) : absl::OkStatus();
}

CanaryWatch::Breach CanaryWatch::CheckViolations(const ModelState& state,
                                                 Watched& watched) const {
  const stored::Model& record = state.record;
  if (!record.canary_rules().has_max_violations()) return std::nullopt;
  const uint64_t allowed = record.canary_rules().max_violations();
  // This server's own count is sooner than the log, and needs no disk.
  ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(state.name));
  uint64_t violations =
      stepper->outcome_tally().CanaryViolations(record.canary_serial());
  const TimePoint now = Clock().Now();
  if (violations <= allowed && now >= watched.violations_due) {
    OutcomeQuery query = SinceCanaryWasSet(record);
    query.only_violations = true;
    auto history = ReadOutcomes(log_, state.name, query);
    watched.violations_due = NextRead(now);
    RETURN_IF_ERROR(history.status());
    violations = history->versions[record.canary_version()].tally.violations;
  }
  if (violations <= allowed) return std::nullopt;
  return absl::StrFormat("%d of its steps broke a guard, and the limit was %d",
                         violations, allowed);
}

CanaryWatch::Breach CanaryWatch::CheckReturns(const ModelState& state,
                                              Watched& watched) const {
  const stored::Model& record = state.record;
  const TimePoint now = Clock().Now();
  if (!record.canary_rules().end_if_worse() || now < watched.returns_due)
    return std::nullopt;
  const absl::Cleanup rest = [&] { watched.returns_due = NextRead(now); };
  ASSIGN_OR_RETURN(const OutcomeHistory history,
                   ReadOutcomes(log_, state.name, SinceCanaryWasSet(record)));
  const api::CompareVersionsResponse verdict =
      Judge(history, record.active_version(), record.canary_version());
  if (verdict.better() != record.active_version()) return std::nullopt;
  return verdict.explanation();
}

void CollectEndedCanaries(const Catalog& catalog, MetricSink& sink) {
  for (const auto& state : catalog.List()) {
    sink.AddGauge("reflexd_canary_ended", "1 if the last canary ended itself.",
                  {{"model", state->name}},
                  state->record.has_ended_canary() ? 1 : 0);
  }
}

}  // namespace reflexd
