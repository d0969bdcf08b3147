#include "core/base/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>

#include "absl/cleanup/cleanup.h"
#include "core/base/entropy.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

absl::Status FileError(const char* verb, const std::string& path) {
  const int error = errno;
  return absl::ErrnoToStatus(
      error, absl::StrFormat("cannot %s %s", verb, Quote(path)));
}

absl::Status TooLarge(const std::string& path, int64_t max_bytes) {
  return Invalid("%s is larger than the limit of %s", Quote(path),
                 FormatBytes(max_bytes));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path,
                                     int64_t max_bytes) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return FileError("open", path);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info {};
  if (fstat(file, &info) != 0) return FileError("read", path);
  if (info.st_size > max_bytes) return TooLarge(path, max_bytes);

  std::string contents;
  contents.reserve(info.st_size);
  std::array<char, 65536> buffer;
  while (true) {
    const ssize_t count = read(file, buffer.data(), buffer.size());
    if (count == 0) return contents;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("read", path);
    if (std::ssize(contents) + count > max_bytes) {
      return TooLarge(path, max_bytes);
    }
    contents.append(buffer.data(), count);
  }
}

absl::Status WriteFile(const std::string& path, absl::string_view contents) {
  // The name is unguessable and new, so that nobody can have put a link there,
  // and short, since the target's own name may take all the room for one.
  const std::string partial =
      absl::StrFormat("%s.reflexd-%016x.partial",
                      path.substr(0, path.rfind('/') + 1), FreshBits());
  // A private file must not become readable by being replaced.
  struct stat old {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  const mode_t mode = replaces ? old.st_mode & 0777 : 0666;
  const int file =
      open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) return FileError("create", path);
  const absl::Cleanup closer = [&] {
    close(file);
    unlink(partial.c_str());
  };
  if (replaces) fchmod(file, mode);  // Restores what the umask took away.
  while (!contents.empty()) {
    const ssize_t count = write(file, contents.data(), contents.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("write", path);
    contents.remove_prefix(count);
  }
  if (fsync(file) != 0 || rename(partial.c_str(), path.c_str()) != 0) {
    return FileError("write", path);
  }
  return absl::OkStatus();
}

}  // namespace reflexd
