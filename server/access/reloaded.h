#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/base/file.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "server/observe/log.h"

namespace reflexd {

// A value that is parsed from files, and again when they change. Files that do
// not parse leave the last good value in force. Thread-safe, but only one
// thread may load.
template <typename T>
class Reloaded {
 public:
  using Texts = std::vector<std::string>;
  using Parser = std::function<absl::StatusOr<T>(const Texts&)>;

  // `what` names the value in the log. An empty path gives an empty text.
  Reloaded(const char* what, std::vector<std::string> paths, Parser parse)
      : what_(what), paths_(std::move(paths)), parse_(std::move(parse)) {}

  absl::Status Load() {
    Texts texts;
    for (const std::string& path : paths_) {
      ASSIGN_OR_RETURN(texts.emplace_back(), path.empty()
                                                 ? std::string()
                                                 : ReadFile(path, kMaxBytes));
    }
    // A file that is caught half written may parse, so a change must be seen
    // twice.
    const bool settled = std::exchange(last_read_, texts) == texts;
    if (generation_ > 0 && (!settled || texts == texts_))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(T value, parse_(texts));
    texts_ = std::move(texts);
    const MutexLock lock(mutex_);
    value_ = std::make_shared<const T>(std::move(value));
    ++generation_;
    return absl::OkStatus();
  }

  // Load, with the outcome in the log if it is news.
  void Reload() {
    const uint64_t before = generation_;
    const absl::Status status = Load();
    if (generation_ != before) {
      Log(LogLevel::kInfo, "reloaded", {{"what", what_}});
    } else if (!status.ok() && status != last_status_) {
      Log(LogLevel::kError, "reload_failed",
          {{"what", what_}, {"error", status.message()}});
    }
    last_status_ = status;
  }

  // Null before the first good Load.
  std::shared_ptr<const T> value() const {
    const MutexLock lock(mutex_);
    return value_;
  }
  // Counts the values that there have been.
  uint64_t generation() const { return generation_; }

 private:
  static constexpr int64_t kMaxBytes = 64 << 20;

  const char* const what_;
  const std::vector<std::string> paths_;
  const Parser parse_;
  Texts texts_;  // Of the value.
  Texts last_read_;
  absl::Status last_status_;

  std::atomic<uint64_t> generation_ = 0;
  mutable Mutex mutex_;
  std::shared_ptr<const T> value_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd
