#include "proto/text/values.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

absl::Status CheckUtf8(absl::string_view text) {
  return IsUtf8(text) ? absl::OkStatus()
                      : Invalid("%s is not UTF-8 text", Quote(text));
}

absl::Status ParseFinite(absl::string_view text, double& target) {
  if (absl::SimpleAtod(text, &target) && std::isfinite(target)) {
    return absl::OkStatus();
  }
  return Invalid("%s is not a finite number", Quote(text));
}

absl::Status ParseUnsigned(absl::string_view text, uint64_t& target) {
  if (absl::SimpleAtoi(text, &target)) return absl::OkStatus();
  return Invalid("%s is not a whole number from 0 to 2^64 - 1", Quote(text));
}

absl::StatusOr<int64_t> ParseCount(absl::string_view text, int64_t least,
                                   int64_t most) {
  int64_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= least && count <= most) {
    return count;
  }
  return Invalid("%s is not a whole number from %d to %d", Quote(text), least,
                 most);
}

absl::StatusOr<bool> ParseBool(absl::string_view text) {
  bool value = text == "on";
  if (value || text == "off" || absl::SimpleAtob(text, &value)) return value;
  return Invalid("%s is not true or false, or on or off", Quote(text));
}

absl::StatusOr<std::chrono::nanoseconds> ParseDuration(absl::string_view text) {
  absl::Duration duration;
  if (absl::ParseDuration(text, &duration) &&
      duration >= absl::ZeroDuration() && duration <= absl::Hours(1e6)) {
    return absl::ToChronoNanoseconds(duration);
  }
  return Invalid("%s is not a duration, such as 500ms, 2s, 10m or 1h30m",
                 Quote(text));
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view text, int64_t most) {
  absl::string_view number = text;
  int shift = 0;
  for (const auto& [unit, bits] :
       {std::pair{"KiB", 10}, {"MiB", 20}, {"GiB", 30}}) {
    if (shift == 0 && absl::ConsumeSuffix(&number, unit)) shift = bits;
  }
  const absl::StatusOr<int64_t> count = ParseCount(number, 0, most >> shift);
  if (count.ok()) return *count << shift;
  return Invalid("%s is not a size of at most %s, such as 4096, 512MiB or 2GiB",
                 Quote(text), FormatBytes(most));
}

}  // namespace reflexd
