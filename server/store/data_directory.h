#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "absl/status/status.h"

namespace reflexd {

// Makes the names in a directory survive a loss of power, where it can be read.
void SyncDirectory(const std::filesystem::path& path);

// The directory of an SQLite store, and the files beside the database: a lock
// against other servers, and a reserve of space for when the disk is full. Not
// thread-safe.
class DataDirectory {
 public:
  DataDirectory() = default;
  ~DataDirectory();
  DataDirectory(const DataDirectory&) = delete;

  // Creates it if need be, and keeps other users out of it. The lock is held
  // until this object is destroyed or the process ends, however that happens.
  absl::Status Open(const std::string& path);

  // Absolute, so that SQLite cannot take it for a URI.
  std::string database_path() const;
  // The folder of the experience logs.
  std::string experience_path() const;

  // Refuses `bytes` of data that would leave statistics and sessions no room.
  absl::Status CheckRoom(int64_t bytes) const;

  // Takes as much of the reserve as the disk has room for. It costs nothing
  // while the reserve is whole.
  void FillReserve();
  void ReleaseReserve();
  bool has_half_of_reserve() const { return 2 * reserved_ >= reserve_size_; }

  // Whether the database holds saved sessions that have been resumed, but could
  // not be deleted. The mark is an empty file, which fits on a full disk.
  bool sessions_are_stale() const;
  absl::Status MarkSessionsStale(bool stale);

 private:
  void MakePrivate() const;

  std::filesystem::path path_;
  int lock_ = -1;
  int reserve_ = -1;
  int64_t reserve_size_ = 0;
  int64_t reserved_ = 0;
};

}  // namespace reflexd
