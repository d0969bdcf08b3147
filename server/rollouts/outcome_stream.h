#pragma once

// The stream of the experience log that has each version's episodes and
// tallies.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "server/experience/experience_log.h"
#include "server/rollouts/comparison.h"

namespace reflexd {

class OutcomeStream final : public LogProducer {
 public:
  std::string stream() const override;
  StreamBounds BoundsOf(const api::ModelSettings& settings) const override;
  void Flush(Stepper& stepper, const Write& write) override;
  bool IsFilling(Stepper& stepper) override;
  int64_t TakeDropped(Stepper& stepper) override;
};

// What one version did, on all replicas.
struct VersionHistory {
  ReturnsByRobot returns;
  // The same, by the serial of the canary that had last been set.
  std::map<uint64_t, ReturnsByRobot> returns_by_serial;
  Spread lengths;
  uint64_t terminations = 0;
  StepTally tally;
};

struct OutcomeHistory {
  std::map<uint64_t, VersionHistory> versions;
  // Whether some records could not be stored, or were damaged since.
  bool has_gaps = false;
};

struct OutcomeQuery {
  int64_t since = 0;  // As UnixNanos gives it.
  // If set, this version counts only from when it became the canary with this
  // serial.
  uint64_t canary_version = 0;
  uint64_t canary_serial = 0;
  // Reads much less, but only `tally.violations` is then complete.
  bool only_violations = false;
};

// An episode that reached two replicas counts once. Slow.
absl::StatusOr<OutcomeHistory> ReadOutcomes(const ExperienceLog& log,
                                            const std::string& model,
                                            const OutcomeQuery& query);

}  // namespace reflexd
