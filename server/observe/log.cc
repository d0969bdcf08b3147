#include "server/observe/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <memory>

#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// In the order of LogLevel.
constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info,
                                spdlog::level::warn, spdlog::level::err};

spdlog::logger& Logger() {
  static spdlog::logger* const logger = [] {
    auto* created = new spdlog::logger(
        "reflexd", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    created->set_pattern(R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l",%v})",
                         spdlog::pattern_time_type::utc);
    return created;
  }();
  return *logger;
}

}  // namespace

LogField::LogField(const char* name, absl::string_view text)
    : json_(absl::StrCat(",\"", name, "\":\"",
                         absl::StrReplaceAll(Printable(text),
                                             {{"\\", "\\\\"}, {"\"", "\\\""}}),
                         "\"")) {}

void Log(LogLevel level, const char* event,
         std::initializer_list<LogField> fields) {
  std::string line = absl::StrCat("\"event\":\"", event, "\"");
  for (const LogField& field : fields) line += field.json();
  const spdlog::string_view_t text(line);
  if (level != LogLevel::kAudit)
    return Logger().log(kLevels[static_cast<int>(level)], text);
  Logger().sinks().front()->log({Logger().name(), spdlog::level::info, text});
}

absl::Status SetLogLevel(absl::string_view name) {
  for (const auto level : kLevels) {
    if (name == spdlog::level::to_string_view(level).data()) {
      Logger().set_level(level);
      return absl::OkStatus();
    }
  }
  return Invalid("unknown level %s; use debug, info, warning or error",
                 Quote(name));
}

}  // namespace reflexd
