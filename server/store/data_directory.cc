#include "server/store/data_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

namespace fs = std::filesystem;

constexpr char kDatabaseFile[] = "reflexd.db";
constexpr char kExperienceFolder[] = "experience";
constexpr char kLockFile[] = "lock";
constexpr char kReserveFile[] = "reserve";
constexpr char kStaleSessionsFile[] = "sessions-are-stale";

// The reserve is a whole number of these.
constexpr int64_t kReservePiece = 32 << 10;

int OpenPrivateFile(const fs::path& path) {
  return open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

absl::Status CreatePrivateFile(const fs::path& path) {
  const int file = OpenPrivateFile(path);
  if (file < 0) return absl::ErrnoToStatus(errno, "cannot write to it");
  close(file);
  return absl::OkStatus();
}

}  // namespace

void SyncDirectory(const fs::path& path) {
  const int directory = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (directory < 0) return;
  fsync(directory);
  close(directory);
}

DataDirectory::~DataDirectory() {
  for (const int file : {reserve_, lock_}) {
    if (file >= 0) close(file);
  }
}

absl::Status DataDirectory::Open(const std::string& path) {
  std::error_code error;
  path_ = fs::absolute(path, error);
  if (!error && fs::create_directories(path_, error))
    SyncDirectory(path_ / "..");
  if (error) return absl::ErrnoToStatus(error.value(), "cannot create it");
  lock_ = OpenPrivateFile(path_ / kLockFile);
  if (lock_ < 0) return absl::ErrnoToStatus(errno, "cannot write to it");
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK)
      return absl::ErrnoToStatus(errno, "cannot lock it");
    return absl::FailedPreconditionError(
        "it is in use by another reflexd; stop that one, or give each server a "
        "directory of its own");
  }
  // SQLite would let everyone read it, and gives its other files the same mode.
  RETURN_IF_ERROR(CreatePrivateFile(database_path()));
  MakePrivate();

  // A disk that has no room even for the empty file still serves.
  reserve_ = OpenPrivateFile(path_ / kReserveFile);
  const uintmax_t share = fs::space(path_, error).capacity / 32;
  reserve_size_ =
      static_cast<int64_t>(std::clamp<uintmax_t>(share, 256 << 10, 8 << 20)) /
      kReservePiece * kReservePiece;
  return absl::OkStatus();
}

// Modes that this user may not change, as on a mounted volume, stay.
void DataDirectory::MakePrivate() const {
  constexpr fs::perms kOtherUsers =
      fs::perms::group_all | fs::perms::others_all;
  std::error_code error;
  std::error_code ignored;
  bool only_ours = true;
  for (fs::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with(kDatabaseFile) || name == kLockFile ||
        name == kReserveFile || name == kStaleSessionsFile ||
        name == kExperienceFolder) {
      fs::permissions(entry->path(), kOtherUsers, fs::perm_options::remove,
                      ignored);
    } else if (name != "lost+found") {
      only_ours = false;
    }
  }
  // A directory that has other uses too, such as /tmp, is not ours to close.
  if (only_ours && !error)
    fs::permissions(path_, kOtherUsers, fs::perm_options::remove, ignored);
}

std::string DataDirectory::database_path() const {
  return (path_ / kDatabaseFile).string();
}

std::string DataDirectory::experience_path() const {
  return (path_ / kExperienceFolder).string();
}

absl::Status DataDirectory::CheckRoom(int64_t bytes) const {
  constexpr uintmax_t kLargestMargin = 64 << 20;
  std::error_code error;
  const fs::space_info disk = fs::space(path_, error);
  const int64_t needed = bytes + static_cast<int64_t>(std::min(
                                     disk.capacity / 16, kLargestMargin));
  if (error || disk.capacity == 0 ||
      std::cmp_greater_equal(disk.available, needed))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the data directory's disk is too full: storing this needs %s free, and "
      "there is %s; free space, or delete a model, a dataset or a job",
      FormatBytes(needed), FormatBytes(static_cast<int64_t>(disk.available))));
}

void DataDirectory::FillReserve() {
  for (int64_t piece = reserve_size_ - reserved_; piece >= kReservePiece;) {
    // The file stays empty, so that a copy of the directory skips the space.
    const bool taken =
        fallocate(reserve_, FALLOC_FL_KEEP_SIZE, reserved_, piece) == 0 ||
        (errno == EOPNOTSUPP &&
         posix_fallocate(reserve_, reserved_, piece) == 0);
    if (taken) reserved_ += piece;
    piece = std::min(taken ? piece : piece / 2 / kReservePiece * kReservePiece,
                     reserve_size_ - reserved_);
  }
}

void DataDirectory::ReleaseReserve() {
  if (ftruncate(reserve_, 0) == 0) reserved_ = 0;
}

bool DataDirectory::sessions_are_stale() const {
  std::error_code ignored;
  return fs::exists(path_ / kStaleSessionsFile, ignored);
}

absl::Status DataDirectory::MarkSessionsStale(bool stale) {
  if (stale == sessions_are_stale()) return absl::OkStatus();
  const fs::path mark = path_ / kStaleSessionsFile;
  if (stale) {
    RETURN_IF_ERROR(Within("the data directory", CreatePrivateFile(mark)));
  } else if (unlink(mark.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot remove " + Quote(mark.string()));
  }
  SyncDirectory(path_);
  return absl::OkStatus();
}

}  // namespace reflexd
