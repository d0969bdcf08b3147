#pragma once

#include <set>
#include <string>

#include "absl/strings/str_join.h"
#include "core/base/mutex.h"

namespace reflexd::cuda {

// Says where work took a slower way than the usual one. Thread-safe.
class Notices {
 public:
  void Add(std::string notice) {
    const MutexLock lock(mutex_);
    if (notices_.size() < kMost) notices_.insert(std::move(notice));
  }

  std::string Text() const {
    const MutexLock lock(mutex_);
    return absl::StrJoin(notices_, "; ");
  }

 private:
  static constexpr size_t kMost = 8;

  mutable Mutex mutex_;
  std::set<std::string> notices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::cuda
