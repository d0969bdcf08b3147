#include "tests/e2e/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "core/base/file.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxOutputBytes = int64_t{1} << 30;

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) {
    pointers.push_back(const_cast<char*>(text.c_str()));
  }
  return pointers;
}

}  // namespace

Process::Process(const Command& command) {
  const std::string paths[] = {files_.Write("in", command.input),
                               files_.Write("out", ""),
                               files_.Write("err", "")};
  std::vector<char*> arguments = Pointers(command.arguments);
  arguments.push_back(nullptr);
  // The first entry of a name wins.
  std::vector<char*> environment = Pointers(command.environment);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    environment.push_back(*entry);
  }
  environment.push_back(nullptr);

  // Unlike fork, this does not run gRPC's fork handlers.
  pid_ = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (int file = 0; file < 3; ++file) {
    dup2(open(paths[file].c_str(), O_RDWR | O_CLOEXEC), file);
  }
  execvpe(arguments[0], arguments.data(), environment.data());
  _exit(127);
}

Process::~Process() {
  if (exit_code_) return;
  Signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::Signal(int signal) const {
  if (!exit_code_) kill(pid_, signal);
}

std::optional<int> Process::Poll() {
  int status = 0;
  if (!exit_code_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    exit_code_ =
        WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_code_;
}

int Process::Wait() {
  Await("a process to end", [this] { return Poll().has_value(); });
  return *exit_code_;
}

std::string Process::out() const {
  return Must(ReadFile(files_.path() + "/out", kMaxOutputBytes));
}

std::string Process::err() const {
  return Must(ReadFile(files_.path() + "/err", kMaxOutputBytes));
}

Finished RunCommand(const Command& command) {
  Process process(command);
  return {process.Wait(), process.out(), process.err()};
}

void Await(const std::string& what, const std::function<bool()>& condition) {
  // Long, since training stands still while other tests keep the cores busy.
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::minutes(8);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("gave up waiting for " + what);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace reflexd
