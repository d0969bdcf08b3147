#include "server/lifecycle/directory_stamp.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace reflexd {
namespace {

ObjectKey StampKey() { return {"stamp", "sessions"}; }

// "none" if there is no such file.
std::string IdentityOf(const std::string& path) {
  struct statx file {};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_INO | STATX_BTIME, &file) != 0)
    return "none";
  if ((file.stx_mask & STATX_BTIME) == 0) file.stx_btime = {};
  return absl::StrCat(file.stx_ino, " ", file.stx_btime.tv_sec, " ",
                      file.stx_btime.tv_nsec);
}

}  // namespace

DirectoryStamp::DirectoryStamp(const std::string& directory, Store& store)
    : path_(directory.empty() ? "" : directory + "/reflexd.db-stamp"),
      store_(store) {}

absl::Status DirectoryStamp::Renew() {
  if (path_.empty()) return absl::OkStatus();
  Remove();
  const int file = open(path_.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
  if (file >= 0) close(file);
  // Without the file, the sessions are saved all the same, and taken for a
  // copy.
  return store_.PutObject(StampKey(), file < 0 ? "lost" : IdentityOf(path_), {},
                          std::nullopt);
}

bool DirectoryStamp::IsCopy() const {
  if (path_.empty()) return false;
  const absl::StatusOr<std::string> saved = store_.ReadObject(StampKey());
  // The first release saved sessions without a stamp.
  if (absl::IsNotFound(saved.status())) return false;
  return !saved.ok() || *saved != IdentityOf(path_);
}

void DirectoryStamp::Remove() {
  if (!path_.empty()) unlink(path_.c_str());
}

}  // namespace reflexd
