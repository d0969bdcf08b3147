#include "client/cli/time_range.h"

#include "tests/support/testing.h"

namespace reflexd::cli {
namespace {

// Both ends in UTC, as seen at 14:02 on 9 March 2025, two hours east of it.
std::string RangeText(const std::string& since, const std::string& until) {
  const absl::TimeZone zone = absl::FixedTimeZone(2 * 3600);
  const absl::Time now =
      absl::FromCivil(absl::CivilMinute(2025, 3, 9, 14, 2), zone);
  const absl::StatusOr<TimeRange> range =
      ParseTimeRange(since, until, now, zone);
  if (!range.ok()) return "refused";
  const auto text = [](std::optional<absl::Time> time) {
    return time ? absl::FormatTime("%d %H:%M:%E*S", *time, absl::UTCTimeZone())
                : "open";
  };
  return text(range->since) + " to " + text(range->until);
}

TEST(TimeRangeTest, ReadsEachWayOfWritingATime) {
  const struct {
    const char* since;
    const char* until;
    const char* range;
  } cases[] = {
      {"14:01", "14:03", "09 12:01:00 to 09 12:03:00"},
      {"9:05:30.25", "", "09 07:05:30.25 to open"},
      {"22:00", "22:10", "08 20:00:00 to 08 20:10:00"},
      {"23:58", "00:03", "08 21:58:00 to 08 22:03:00"},
      {"", "2025-03-07", "open to 06 22:00:00"},
      {"2025-03-07 10:00", "2025-03-07T10:00:01Z",
       "07 08:00:00 to 07 10:00:01"},
      {"2025-03-10T10:00-05:00", "", "10 15:00:00 to open"},
      {"1741521660.5", "", "09 12:01:00.5 to open"},
      {"1h30m", "-90s", "09 10:32:00 to 09 12:00:30"},
      {"14:01", "14:00", "refused"},
      {"25:00", "", "refused"},
      {"nan", "", "refused"},
      {"", "inf", "refused"},
      {"infinite-past", "", "refused"},
  };
  for (const auto& [since, until, range] : cases)
    EXPECT_EQ(RangeText(since, until), range) << since << " to " << until;
}

}  // namespace
}  // namespace reflexd::cli
