#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace reflexd::cli {

struct TimeRange {
  std::optional<absl::Time> since;
  std::optional<absl::Time> until;
};

// The zone in which `date` tells the time.
absl::TimeZone LocalZone();

// Each text is empty, or one of:
//
//   14:01, 14:01:30.5         a time of day, today
//   2025-03-09, 2025-03-09 14:01, 2025-03-09T14:01:30Z
//   1741528860.25             Unix seconds
//   90s, 5m, 1h30m            that long before `now`
//
// A time without an offset is in `zone`. If `since` is a time of day that has
// not yet come, the range is yesterday's.
absl::StatusOr<TimeRange> ParseTimeRange(const std::string& since,
                                         const std::string& until,
                                         absl::Time now, absl::TimeZone zone);

}  // namespace reflexd::cli
