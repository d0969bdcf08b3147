#include "examples/cartpole/local_server.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/file.h"
#include "core/base/status.h"
#include "examples/cartpole/shell.h"
#include "examples/cartpole/terminal.h"

namespace cartpole {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kStartLimit = std::chrono::seconds(60);
constexpr auto kStopLimit = std::chrono::seconds(3);
constexpr auto kPollInterval = std::chrono::milliseconds(10);
constexpr int64_t kMaxLogBytes = 1 << 20;

absl::Status SystemError(absl::string_view action) {
  return absl::InternalError(
      absl::StrCat("cannot ", action, ": ", std::strerror(errno)));
}

// The address in the log's "ready" event, or nothing yet.
std::string ReadyAddress(absl::string_view log) {
  const size_t event = log.find(R"("event":"ready")");
  constexpr absl::string_view kKey = R"("listen":")";
  const size_t key = log.find(kKey, event);
  if (key == log.npos) return "";
  log.remove_prefix(key + kKey.size());
  const size_t end = log.find('"');
  return end == log.npos ? "" : std::string(log.substr(0, end));
}

// Settings meant for the user's own server must not reach this one.
std::vector<char*> EnvironmentWithoutServerFlags() {
  std::vector<char*> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!absl::StartsWith(*entry, "REFLEXD_")) environment.push_back(*entry);
  }
  environment.push_back(nullptr);
  return environment;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalServer>> LocalServer::Start(
    const std::string& model, const std::string& model_file) {
  namespace fs = std::filesystem;
  std::error_code error;
  const std::string program =
      fs::read_symlink("/proc/self/exe", error).replace_filename("reflexd");
  if (access(program.c_str(), X_OK) != 0) {
    return absl::NotFoundError(
        absl::StrCat(program, " is missing; build it with ./dev build"));
  }
  std::string directory =
      fs::temp_directory_path(error) / "reflexd-demo-XXXXXX";
  if (error || mkdtemp(directory.data()) == nullptr) {
    return SystemError("make a temporary directory (check TMPDIR)");
  }
  std::unique_ptr<LocalServer> server(new LocalServer);
  server->directory_ = directory;
  server->command_ = {program, "--model", absl::StrCat(model, "=", model_file),
                      "--metrics-listen", "off"};
  RETURN_IF_ERROR(server->Spawn());
  RETURN_IF_ERROR(server->AwaitReady());
  return server;
}

LocalServer::~LocalServer() {
  if (!HasExited()) kill(pid_, SIGTERM);
  const auto limit = Clock::now() + kStopLimit;
  while (!HasExited()) {
    if (Clock::now() > limit) kill(pid_, SIGKILL);
    std::this_thread::sleep_for(kPollInterval);
  }
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

std::string LocalServer::ShellCommand() const {
  std::string line;
  for (const std::string& word : command_) {
    absl::StrAppend(&line, ShellWord(word), " ");
  }
  return absl::StrCat(line, "--listen ", address_,
                      " --data-dir \"$(mktemp -d)\"");
}

absl::Status LocalServer::Spawn() {
  std::vector<std::string> words = command_;
  words.insert(words.end(), {"--listen", "127.0.0.1:0", "--drain", "0s",
                             "--data-dir", directory_ + "/data"});
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  const std::vector<char*> environment = EnvironmentWithoutServerFlags();

  const int log =
      open(log_path().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (log < 0) return SystemError("create the server's log");
  pid_ = fork();
  if (pid_ == 0) {
    // Ctrl-C is the demo's to handle, and even a killed demo leaves no server.
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(log, STDOUT_FILENO);
    dup2(log, STDERR_FILENO);
    execve(argv[0], argv.data(), environment.data());
    _exit(127);
  }
  const absl::Status status =
      pid_ < 0 ? SystemError("start reflexd") : absl::OkStatus();
  close(log);
  return status;
}

absl::Status LocalServer::AwaitReady() {
  const auto limit = Clock::now() + kStartLimit;
  while (StopSignal() == 0) {
    const bool exited = HasExited();
    ASSIGN_OR_RETURN(const std::string log,
                     reflexd::ReadFile(log_path(), kMaxLogBytes));
    if (exited || Clock::now() > limit) {
      return absl::UnavailableError(absl::StrCat(
          "reflexd did not start; it said: ", absl::StripAsciiWhitespace(log)));
    }
    address_ = ReadyAddress(log);
    if (!address_.empty()) return absl::OkStatus();
    std::this_thread::sleep_for(kPollInterval);
  }
  return absl::CancelledError("interrupted");
}

bool LocalServer::HasExited() {
  if (pid_ > 0 && waitpid(pid_, nullptr, WNOHANG) != 0) pid_ = -1;
  return pid_ <= 0;
}

}  // namespace cartpole
