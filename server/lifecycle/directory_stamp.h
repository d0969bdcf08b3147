#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace reflexd {

// Tells the data directory in which sessions were saved from a copy of it. The
// robots of a copy may have run on since, so its sessions may be out of date.
// The store keeps the inode and the birth time of a file that is made for each
// save, and no copy can keep those.
class DirectoryStamp {
 public:
  // With an empty `directory`, it does nothing and sees no copy.
  DirectoryStamp(const std::string& directory, Store& store);

  // Before sessions are saved.
  absl::Status Renew();
  bool IsCopy() const;
  // Once the sessions are open, so that they pass for current only once.
  void Remove();

 private:
  const std::string path_;
  Store& store_;
};

}  // namespace reflexd
