#include "server/app/upkeep.h"

#include <algorithm>
#include <utility>

#include "core/base/thread_pool.h"
#include "server/app/repeat.h"
#include "server/lifecycle/automatic_normalization.h"
#include "server/lifecycle/versions.h"
#include "server/observe/log.h"
#include "server/services/health_service.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kPeriod(100);
// Trials of automatic updates rest this many times as long as they ran, so that
// a small `apply_every_rows` cannot take a core from the robots.
constexpr int kRestPerTrial = 4;
constexpr std::chrono::seconds kLongestRest(10);

}  // namespace

Upkeep::Upkeep(Catalog& catalog, Dispatcher& dispatcher, Devices& devices,
               HealthService& health, bool has_replicas)
    : catalog_(catalog),
      dispatcher_(dispatcher),
      devices_(devices),
      health_(health),
      has_replicas_(has_replicas),
      watching_(Repeat(kPeriod, [this] { WatchSessionsAndDevices(); })),
      tending_(Repeat(kPeriod, [this] { TendModels(); })) {}

void Upkeep::WatchSessionsAndDevices() {
  // Before the sweep, which can wait behind a thread that waits for the GPU.
  WatchGpu();
  dispatcher_.Sweep();
}

void Upkeep::WatchGpu() {
  const absl::Status status = devices_.gpu_health();
  if (status.ok()) return;
  const bool restart = !devices_.health().ok();
  if (!std::exchange(device_failed_, true)) {
    Log(LogLevel::kError, "device_failed",
        {{"error", status.message()},
         {"effect", restart ? "liveness fails, so that the server is restarted"
                            : "no model is on it, so the server goes on"}});
  }
  if (restart) health_.Set(HealthService::Condition::kFailed);
}

void Upkeep::TendModels() {
  // Trials of statistics are heavy work, and this thread does nothing else.
  if (rounds_++ == 0)
    ThreadPool::SetPriority(ThreadPool::Priority::kBackground);
  // What keeps a version may be on another replica, and asking takes a
  // transaction.
  const bool retain = !has_replicas_ || rounds_ % 20 == 0;
  const bool apply = Clock().Now() >= next_trials_;
  Duration trying{};
  std::map<std::string, std::string> errors;
  for (const auto& state : catalog_.List()) {
    absl::Status status;
    if (apply) {
      const TimePoint start = Clock().Now();
      status = ApplyGathered(catalog_, *state);
      trying += Clock().Now() - start;
    }
    if (retain) status.Update(EnforceRetention(catalog_, *state));
    if (status.ok()) continue;
    const std::string& error = errors[state->name] =
        std::string(status.message());
    if (error == last_errors_[state->name]) continue;
    Log(LogLevel::kWarning, "upkeep_failed",
        {{"model", state->name}, {"error", error}});
  }
  if (apply) {
    next_trials_ = Clock().Now() +
                   std::min<Duration>(kRestPerTrial * trying, kLongestRest);
  }
  if (!retain || !apply) errors.merge(last_errors_);
  last_errors_ = std::move(errors);
}

}  // namespace reflexd
