#include "core/formats/isolated.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "absl/base/config.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/detect.h"
#include "core/formats/native.h"

// The child is run as `PROGRAM --import-child FAST_TANH MEMORY SECONDS`, and
// then a key and a value for each ONNX option. It reads the file from one
// descriptor and writes four fields to another, each after its length: an
// error, the format, the notices (a line each) and a native file.

namespace reflexd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr absl::string_view kChildFlag = "--import-child";
constexpr int kChildArguments = 6;

std::string ChoiceText(std::optional<bool> choice) {
  return !choice ? "unset" : *choice ? "true" : "false";
}

std::optional<bool> ChoiceOf(absl::string_view text) {
  return text == "unset" ? std::nullopt : std::optional(text == "true");
}
constexpr int kFileDescriptor = 3;
constexpr int kReplyDescriptor = 4;
// The file, its tensors, two guesses at the graph, packed weights, the reply.
constexpr int64_t kMemoryPerFileByte = 8;

#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
constexpr bool kCanLimitAddressSpace = false;  // They reserve terabytes.
#else
constexpr bool kCanLimitAddressSpace = true;
#endif

// Without this, the child would run the whole program again.
std::atomic<bool> main_runs_child = false;

struct Reply {
  std::string error;
  std::string format;
  std::string notices;
  std::string native;
};

// Owns a descriptor, moved clear of those that the child is given.
class Descriptor {
 public:
  explicit Descriptor(int fd)
      : fd_(fd < 0 ? fd : fcntl(fd, F_DUPFD_CLOEXEC, kReplyDescriptor + 1)) {
    if (fd >= 0) close(fd);
  }
  ~Descriptor() { Close(); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int get() const { return fd_; }
  void Close() {
    if (fd_ >= 0) close(fd_);
    fd_ = -1;
  }

 private:
  int fd_;
};

bool WriteAll(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool WriteField(absl::string_view field) {
  const uint64_t size = field.size();
  return WriteAll(kReplyDescriptor,
                  {reinterpret_cast<const char*>(&size), sizeof(size)}) &&
         WriteAll(kReplyDescriptor, field);
}

bool ReadAll(int fd, char* data, size_t size, Clock::time_point deadline) {
  while (size > 0) {
    const int64_t left =
        std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now())
            .count();
    if (left <= 0) return false;
    pollfd readable{.fd = fd, .events = POLLIN};
    if (poll(&readable, 1, static_cast<int>(std::min<int64_t>(left, 1000))) <=
        0)
      continue;
    const ssize_t count = read(fd, data, size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    data += count;
    size -= count;
  }
  return true;
}

bool ReadField(int fd, std::string& field, Clock::time_point deadline) {
  uint64_t size = 0;
  if (!ReadAll(fd, reinterpret_cast<char*>(&size), sizeof(size), deadline) ||
      size > kMaxCheckpointBytes) {
    return false;
  }
  field.resize(size);
  return ReadAll(fd, field.data(), size, deadline);
}

absl::Status CannotStart(int error) {
  return absl::UnavailableError(absl::StrCat(
      "cannot start the process that converts checkpoints: ", strerror(error)));
}

// Only what loading the program needs: the rest may hold the server's secrets.
std::vector<char*> ChildEnvironment() {
  std::vector<char*> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    for (const char* name : {"LD_LIBRARY_PATH=", "ASAN_", "UBSAN_", "TSAN_"}) {
      if (absl::StartsWith(*entry, name)) kept.push_back(*entry);
    }
  }
  kept.push_back(nullptr);
  return kept;
}

absl::StatusOr<pid_t> Spawn(std::vector<std::string> arguments, int file,
                            int reply) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
  }
  posix_spawn_file_actions_adddup2(&actions, file, kFileDescriptor);
  posix_spawn_file_actions_adddup2(&actions, reply, kReplyDescriptor);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  // In its own group, a Ctrl-C meant for the server does not look like a crash.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK |
                                            POSIX_SPAWN_SETSIGDEF |
                                            POSIX_SPAWN_SETPGROUP);
  std::vector<char*> argv;
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawn(&child, "/proc/self/exe", &actions, &attributes,
                                argv.data(), ChildEnvironment().data());
  if (error != 0) return CannotStart(error);
  return child;
}

absl::StatusOr<Reply> ConvertInChild(absl::string_view bytes,
                                     const ImportOptions& options,
                                     const ImportLimits& limits) {
  const Descriptor file(memfd_create("checkpoint", MFD_CLOEXEC));
  std::array<int, 2> ends{};
  if (file.get() < 0 || !WriteAll(file.get(), bytes) ||
      pipe2(ends.data(), O_CLOEXEC) != 0) {
    return CannotStart(errno);
  }
  const Descriptor from_child(ends[0]);
  Descriptor to_parent(ends[1]);
  if (from_child.get() < 0 || to_parent.get() < 0) return CannotStart(EMFILE);

  const int64_t memory =
      limits.base_memory_bytes + kMemoryPerFileByte * std::ssize(bytes);
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(limits.time);
  const Clock::time_point deadline = Clock::now() + limits.time;
  std::vector<std::string> arguments = {program_invocation_name,
                                        std::string(kChildFlag),
                                        ChoiceText(options.gru_fast_tanh),
                                        ChoiceText(options.td3_head),
                                        absl::StrCat(memory),
                                        absl::StrCat(seconds.count() + 1)};
  for (const auto& [key, value] : options.onnx.Settings()) {
    arguments.insert(arguments.end(), {key, value});
  }
  ASSIGN_OR_RETURN(const pid_t child,
                   Spawn(std::move(arguments), file.get(), to_parent.get()));
  to_parent.Close();

  Reply reply;
  const bool complete = ReadField(from_child.get(), reply.error, deadline) &&
                        ReadField(from_child.get(), reply.format, deadline) &&
                        ReadField(from_child.get(), reply.notices, deadline) &&
                        ReadField(from_child.get(), reply.native, deadline);
  const bool late = Clock::now() >= deadline;
  kill(child, SIGKILL);  // Not yet reaped, so the id is still its own.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (complete) return reply;
  if (late) {
    return Invalid(
        "reading it took longer than the limit of %g s; the file is probably "
        "damaged, so copy or save it again",
        std::chrono::duration<double>(limits.time).count());
  }
  return Invalid(
      "the process that read it crashed (%s %d) or passed its limit of %s; the "
      "file is probably damaged, so copy or save it again",
      WIFSIGNALED(status) ? "signal" : "exit code",
      WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status),
      FormatBytes(memory));
}

// A library of the parent may have opened files without O_CLOEXEC. Before glibc
// 2.34, posix_spawn cannot close them.
void CloseInheritedDescriptors() {
  std::vector<int> inherited;
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    int fd = 0;
    if (absl::SimpleAtoi(entry.path().filename().string(), &fd) &&
        fd > kReplyDescriptor) {
      inherited.push_back(fd);
    }
  }
  for (const int fd : inherited) close(fd);
}

// Lowers a limit. One that is already lower stays.
void Limit(int resource, rlim_t most) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(limit.rlim_cur, most);
  setrlimit(resource, &limit);
}

bool ConvertAndReply(const ImportOptions& options) {
  struct stat info {};
  if (fstat(kFileDescriptor, &info) != 0) return false;
  const void* bytes =
      mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, kFileDescriptor, 0);
  if (bytes == MAP_FAILED) return false;
  const absl::StatusOr<Checkpoint> checkpoint = ParseCheckpoint(
      {static_cast<const char*>(bytes), static_cast<size_t>(info.st_size)},
      options);
  if (!checkpoint.ok()) {
    return WriteField(checkpoint.status().message()) && WriteField("") &&
           WriteField("") && WriteField("");
  }
  return WriteField("") && WriteField(FormatName(checkpoint->format)) &&
         WriteField(absl::StrJoin(checkpoint->notices, "\n")) &&
         WriteField(WriteNative(checkpoint->graph, checkpoint->example));
}

}  // namespace

absl::StatusOr<Checkpoint> ParseCheckpointIsolated(absl::string_view bytes,
                                                   const ImportOptions& options,
                                                   const ImportLimits& limits) {
  RETURN_IF_ERROR(options.onnx.Check());
  ASSIGN_OR_RETURN(const Format format, DetectFormat(bytes));
  if (format == Format::kNative || format == Format::kJson) {
    return ParseCheckpoint(bytes, options);
  }
  if (!main_runs_child) {
    return absl::FailedPreconditionError(
        "this program cannot convert checkpoints: its main must call "
        "RunImportChild");
  }
  ASSIGN_OR_RETURN(const Reply reply, ConvertInChild(bytes, options, limits));
  if (!reply.error.empty()) return Invalid("%s", Printable(reply.error));
  ASSIGN_OR_RETURN(Checkpoint checkpoint, ReadNative(reply.native));
  // Only the child opens a tar.
  checkpoint.format =
      reply.format == FormatName(Format::kOnnx) ? Format::kOnnx : format;
  checkpoint.notices = absl::StrSplit(reply.notices, '\n', absl::SkipEmpty());
  return checkpoint;
}

absl::StatusOr<Checkpoint> LoadCheckpointIsolated(
    const std::string& path, const ImportOptions& options) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadCheckpointFile(path));
  return Within(Quote(path), ParseCheckpointIsolated(bytes, options));
}

std::optional<int> RunImportChild(int argc, char** argv) {
  main_runs_child = true;
  if (argc < kChildArguments || argv[1] != kChildFlag) return std::nullopt;
  uint64_t memory = 0;
  uint64_t seconds = 0;
  if (!absl::SimpleAtoi(argv[4], &memory) ||
      !absl::SimpleAtoi(argv[5], &seconds)) {
    return 2;
  }
  CloseInheritedDescriptors();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 0);  // RLIMIT_CORE does not stop a dump to a pipe.
  Limit(RLIMIT_CORE, 0);
  Limit(RLIMIT_FSIZE, 0);
  Limit(RLIMIT_CPU, seconds);
  if (kCanLimitAddressSpace) Limit(RLIMIT_AS, memory);
  ImportOptions options{.gru_fast_tanh = ChoiceOf(argv[2]),
                        .td3_head = ChoiceOf(argv[3])};
  for (int i = kChildArguments; i + 1 < argc; i += 2) {
    if (!options.onnx.Set(argv[i], argv[i + 1]).ok()) return 2;
  }
  return ConvertAndReply(options) ? 0 : 1;
}

}  // namespace reflexd
