#include "client/cli/output_file.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <map>

#include "core/base/file.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

constexpr char kStandardOutput[] = "-";

// Holds Ctrl-C back, since it would leave WriteFile's temporary file behind.
absl::Status WriteUninterrupted(const std::string& path,
                                absl::string_view bytes) {
  static std::atomic<int> held = 0;
  std::map<int, void (*)(int)> handlers;
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGXFSZ}) {
    handlers[signal] = std::signal(signal, [](int caught) { held = caught; });
  }
  absl::Status status = WriteFile(path, bytes);
  for (const auto& [signal, handler] : handlers) std::signal(signal, handler);
  if (held != 0 && held != SIGXFSZ) std::raise(held);
  return status;
}

}  // namespace

void OutputFile::Declare(Arguments& arguments) {
  arguments.Path("-o,--output", "Where to write it; - is standard output",
                 path_);
}

// WriteFile renames over its target, which must not befall a link or a device.
absl::StatusOr<std::string> OutputFile::Target() const {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::exists(path_, error)) {
    const fs::path folder = fs::absolute(path_, error).parent_path();
    if (access(folder.c_str(), W_OK) == 0) return path_;
    const int cause = errno;
    return absl::ErrnoToStatus(cause, "cannot create " + Quote(path_));
  }
  const fs::path target = fs::canonical(path_, error);
  if (fs::is_regular_file(target, error)) return target.string();
  return Invalid("%s is not a regular file; name one, or use -o - for a pipe",
                 Quote(path_));
}

absl::Status OutputFile::Check() const {
  return path_ == kStandardOutput ? absl::OkStatus() : Target().status();
}

absl::Status OutputFile::Write(const Settings& settings,
                               absl::string_view bytes, Written report) const {
  if (path_ == kStandardOutput) {
    std::fwrite(bytes.data(), 1, bytes.size(), stdout);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string target, Target());
  RETURN_IF_ERROR(WriteUninterrupted(target, bytes));
  report.path = path_;
  report.bytes = bytes.size();
  PrintWritten(settings.json, report);
  return absl::OkStatus();
}

}  // namespace reflexd::cli
