#include "client/cli/time_range.h"

#include <cmath>
#include <ctime>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

std::optional<absl::Time> ParseDateAndTime(const std::string& text,
                                           absl::TimeZone zone) {
  absl::Time time;
  const auto parses_as = [&](const std::string& format) {
    return absl::ParseTime(format, text, zone, &time, nullptr) &&
           time > absl::InfinitePast() && time < absl::InfiniteFuture();
  };
  if (parses_as("%Y-%m-%d")) return time;
  for (const char* separator : {"T", " "}) {
    for (const char* clock : {"%H:%M", "%H:%M:%E*S"}) {
      for (const char* offset : {"", "%Ez"}) {
        if (parses_as(absl::StrCat("%Y-%m-%d", separator, clock, offset)))
          return time;
      }
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<absl::Time>> ParseMoment(const std::string& text,
                                                      absl::Time now,
                                                      absl::CivilDay day,
                                                      absl::TimeZone zone) {
  if (text.empty()) return std::nullopt;
  constexpr double kLatestSecond = 1e11;
  if (double seconds = 0; absl::SimpleAtod(text, &seconds) && seconds >= 0 &&
                          seconds < kLatestSecond)
    return absl::FromUnixMicros(std::llround(seconds * 1e6));
  if (absl::Duration ago; absl::ParseDuration(text, &ago) &&
                          absl::AbsDuration(ago) < absl::Seconds(kLatestSecond))
    return now - absl::AbsDuration(ago);
  for (const std::string& whole :
       {text, absl::FormatCivilTime(day) + "T" + text}) {
    if (const auto time = ParseDateAndTime(whole, zone)) return time;
  }
  return Invalid(
      "%s is no time; write 14:01, 14:01:30, 2025-03-09T14:01Z, Unix seconds, "
      "or 5m for five minutes ago",
      Quote(text));
}

}  // namespace

absl::TimeZone LocalZone() {
  // Abseil takes a TZ that names no file, such as "JST-9", for UTC.
  const absl::TimeZone named = absl::LocalTimeZone();
  const time_t now = time(nullptr);
  tm local{};
  if (localtime_r(&now, &local) == nullptr ||
      named.At(absl::FromTimeT(now)).offset == local.tm_gmtoff)
    return named;
  return absl::FixedTimeZone(static_cast<int>(local.tm_gmtoff));
}

absl::StatusOr<TimeRange> ParseTimeRange(const std::string& since,
                                         const std::string& until,
                                         absl::Time now, absl::TimeZone zone) {
  const auto on = [&](absl::CivilDay day) -> absl::StatusOr<TimeRange> {
    TimeRange range;
    ASSIGN_OR_RETURN(range.since,
                     Within("--since", ParseMoment(since, now, day, zone)));
    ASSIGN_OR_RETURN(range.until,
                     Within("--until", ParseMoment(until, now, day, zone)));
    return range;
  };
  const absl::CivilDay today = absl::ToCivilDay(now, zone);
  ASSIGN_OR_RETURN(TimeRange range, on(today));
  ASSIGN_OR_RETURN(const TimeRange yesterday, on(today - 1));
  // The server's clock may be a little ahead.
  if (range.since > now + absl::Minutes(5) && yesterday.since != range.since) {
    range.since = yesterday.since;
    // Otherwise the range spans midnight.
    if (yesterday.until > range.since) range.until = yesterday.until;
  }
  if (range.since && range.until && *range.until < *range.since)
    return Invalid("--until is before --since; swap them");
  return range;
}

}  // namespace reflexd::cli
