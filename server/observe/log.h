#pragma once

#include <concepts>
#include <initializer_list>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace reflexd {

// kAudit shows as "info", at every --log-level.
enum class LogLevel { kDebug, kInfo, kWarning, kError, kAudit };

// A named value of a log line. Text is escaped, so it may come from anyone.
class LogField {
 public:
  LogField(const char* name, absl::string_view text);
  LogField(const char* name, std::integral auto number)
      : json_(absl::StrCat(",\"", name, "\":", number)) {}

  const std::string& json() const { return json_; }

 private:
  std::string json_;
};

// Writes one line of JSON to stderr: time, level, event, then the fields.
// Thread-safe.
void Log(LogLevel level, const char* event,
         std::initializer_list<LogField> fields = {});

// "debug", "info", "warning" or "error".
absl::Status SetLogLevel(absl::string_view name);

}  // namespace reflexd
