#include "server/app/upkeep.h"

#include <utility>

#include "server/app/repeat.h"
#include "server/lifecycle/normalization.h"
#include "server/lifecycle/versions.h"
#include "server/observe/log.h"
#include "server/services/health_service.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kPeriod(100);

}  // namespace

Upkeep::Upkeep(Catalog& catalog, HealthService& health)
    : catalog_(catalog),
      health_(health),
      watching_(Repeat(kPeriod, [this] { WatchSessionsAndDevices(); })),
      tending_(Repeat(kPeriod, [this] { TendModels(); })) {}

void Upkeep::WatchSessionsAndDevices() {
  catalog_.dispatcher().Sweep();
  const absl::Status status = catalog_.devices().health();
  if (status.ok() || std::exchange(device_failed_, true)) return;
  Log(LogLevel::kError, "device_failed", {{"error", status.message()}});
  health_.Set(HealthService::Condition::kFailed);
}

void Upkeep::TendModels() {
  // What keeps a version may be on another replica, and asking takes a
  // transaction.
  const bool retain =
      catalog_.store().shared() == nullptr || ++rounds_ % 20 == 0;
  std::map<std::string, std::string> errors;
  for (const auto& state : catalog_.List()) {
    absl::Status status = ApplyGathered(catalog_, *state);
    if (retain) status.Update(EnforceRetention(catalog_, *state));
    if (status.ok()) continue;
    const std::string& error = errors[state->name] =
        std::string(status.message());
    if (error == last_errors_[state->name]) continue;
    Log(LogLevel::kWarning, "upkeep_failed",
        {{"model", state->name}, {"error", error}});
  }
  if (!retain) errors.merge(last_errors_);
  last_errors_ = std::move(errors);
}

}  // namespace reflexd
