#pragma once

#include <map>
#include <memory>

#include "core/base/mutex.h"
#include "inference/open_inference.pb.h"
#include "server/models/version.h"

namespace reflexd::open_inference {

// One request's way through the server.
struct Passage {
  TimePoint arrived;
  TimePoint queued;  // Its inputs were read.
  TimePoint began;
  TimePoint computed;
  int64_t rows = 0;        // That ran. None does for a retry.
  int64_t batch_rows = 0;  // With those of other requests.
};

// What ModelStatistics reports. It keeps no version alive. Thread-safe.
class Statistics {
 public:
  // Each of these takes the request to end now.
  void AddSuccess(const VersionPtr& version, const Passage& passage);
  void AddFailure(const VersionPtr& version, const Passage& passage);

  void Describe(const VersionPtr& version,
                inference::ModelStatistics& message) const;

 private:
  struct Totals {
    int64_t successes = 0;
    int64_t failures = 0;
    int64_t rows = 0;
    double batches = 0;  // A request counts for its share of one.
    TimePoint last;
    Duration failed{};
    Duration input{};
    Duration queue{};
    Duration infer{};
    Duration output{};
  };

  Totals& TotalsOf(const VersionPtr& version)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::map<std::weak_ptr<Version>, Totals, std::owner_less<>> totals_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace reflexd::open_inference
