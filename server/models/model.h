#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "core/base/mutex.h"
#include "server/models/version.h"

namespace reflexd {

// A model's versions and settings at one moment. A batch takes one and so sees
// no change half way.
struct Lineup {
  std::string name;
  std::map<uint64_t, VersionPtr> versions;
  VersionPtr active;
  bool require_steps = false;

  // 0 means the active one.
  absl::StatusOr<VersionPtr> Find(uint64_t number) const;
};

// A name that robots call, and what it stands for now. Thread-safe.
class Model {
 public:
  explicit Model(Lineup lineup);

  const std::string& name() const { return name_; }
  std::shared_ptr<const Lineup> lineup() const;
  void Publish(Lineup lineup);

 private:
  const std::string name_;
  mutable Mutex mutex_;
  std::shared_ptr<const Lineup> lineup_ ABSL_GUARDED_BY(mutex_);
};

// Names appear in paths, labels and logs, so they are kept plain.
absl::Status CheckModelName(absl::string_view name);

}  // namespace reflexd
