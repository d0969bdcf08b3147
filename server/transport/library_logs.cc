#include "server/transport/library_logs.h"

#include <atomic>
#include <string>

#include "absl/strings/match.h"
#include "server/observe/clock.h"
#include "server/observe/log.h"

// Current versions of both libraries log through Abseil. Debian's have a hook
// each, and no version has both ways.
#if __has_include(<google/protobuf/stubs/logging.h>)
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#define REFLEXD_LIBRARIES_HAVE_LOG_HOOKS
#else
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#endif

namespace reflexd {
namespace {

// Anyone can make gRPC complain, with a failed handshake for example. A flood
// of that must not fill the disk, or hold up the loops that write it.
void LogForGrpc(absl::string_view message) {
  constexpr int kMostLinesPerSecond = 10;
  static std::atomic<TimePoint> second_began;
  static std::atomic<int> lines = 0;
  if (const TimePoint now = Clock().Now();
      now - second_began.load() >= std::chrono::seconds(1)) {
    second_began = now;
    lines = 0;
  }
  if (++lines <= kMostLinesPerSecond)
    Log(LogLevel::kWarning, "grpc", {{"message", message}});
}

// It reports clients' malformed messages, which they are told of anyway.
void LogForProtobuf(bool fatal, absl::string_view message) {
  Log(fatal ? LogLevel::kError : LogLevel::kDebug, "protobuf",
      {{"message", message}});
}

}  // namespace

#ifdef REFLEXD_LIBRARIES_HAVE_LOG_HOOKS

void CaptureLibraryLogs() {
  gpr_set_log_function(
      [](gpr_log_func_args* entry) { LogForGrpc(entry->message); });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel level,
                                     const char*, int,
                                     const std::string& message) {
    LogForProtobuf(level == google::protobuf::LOGLEVEL_FATAL, message);
  });
}

#else

void CaptureLibraryLogs() {
  class Sink final : public absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      if (absl::StrContains(entry.source_filename(), "google/protobuf")) {
        LogForProtobuf(entry.log_severity() == absl::LogSeverity::kFatal,
                       entry.text_message());
      } else {
        LogForGrpc(entry.text_message());
      }
    }
  };
  // The libraries' threads may log until the process ends.
  static Sink* const sink = new Sink;
  absl::AddLogSink(sink);
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::InitializeLog();
}

#endif

}  // namespace reflexd
