#pragma once

#include <map>
#include <optional>
#include <string>

#include "server/experience/experience_log.h"

namespace reflexd {

// Ends the canaries that have broken their rules. Every replica watches, and
// the first to see a breach acts on it. Not thread-safe.
class CanaryWatch {
 public:
  CanaryWatch(Catalog& catalog, Dispatcher& dispatcher,
              const ExperienceLog& log)
      : catalog_(catalog), dispatcher_(dispatcher), log_(log) {}

  // Call it often, at low priority. It reads the log only as often as is cheap.
  void Look();

 private:
  struct Watched {
    TimePoint violations_due;
    TimePoint returns_due;
    std::string last_error;  // A failure is logged when it changes.
  };
  using Breach = absl::StatusOr<std::optional<std::string>>;

  absl::Status Look(const ModelState& state, Watched& watched);
  Breach CheckViolations(const ModelState& state, Watched& watched) const;
  Breach CheckReturns(const ModelState& state, Watched& watched) const;

  Catalog& catalog_;
  Dispatcher& dispatcher_;
  const ExperienceLog& log_;
  std::map<std::string, Watched> watched_;
};

void CollectEndedCanaries(const Catalog& catalog, MetricSink& sink);

}  // namespace reflexd
