#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "server/sessions/step_observer.h"

namespace reflexd {

// The most that one model's recording holds, whatever its number of rows.
inline constexpr int64_t kMaxRecordingBytes = int64_t{256} << 20;

// The latest steps that a model has served. Rows are shared with those who are
// reading them. Thread-safe.
class Recorder final : public StepObserver {
 public:
  struct Ports {
    struct Named {
      std::string name;
      Shape shape;
      bool operator==(const Named&) const = default;
    };
    std::vector<Named> all;  // The inputs, and then the outputs.
    bool recurrent = false;
    bool operator==(const Ports&) const = default;
  };

  struct Row {
    std::shared_ptr<const Ports> ports;
    std::string owner;
    std::string session;
    uint64_t step = 0;
    uint64_t version = 0;
    bool started = false;
    std::vector<float> values;  // Each port's in turn.
  };
  using Rows = std::vector<std::shared_ptr<const Row>>;

  // Keeps that many rows from now on. 0 discards all.
  void SetLimit(uint64_t rows);
  bool on() const { return limit_ > 0; }

  void Observe(const StepJob& job) override;
  // Those with the ports of the latest, oldest first.
  Rows Read() const;

 private:
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<uint64_t> limit_ = 0;
  mutable Mutex mutex_;
  std::deque<std::shared_ptr<const Row>> rows_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The ports, and the version that they were last seen in.
  std::shared_ptr<const Ports> ports_ ABSL_GUARDED_BY(mutex_);
  uint64_t ports_version_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace reflexd
