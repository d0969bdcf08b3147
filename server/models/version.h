#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/devices/devices.h"
#include "core/formats/checkpoint.h"
#include "core/plan/lane_pool.h"

namespace reflexd {

// Where a version came from.
struct Provenance {
  std::string format;
  std::vector<std::string> notices;
};

// One set of weights, ready to run, with the slab of its sessions' state.
// Requests and sessions share ownership, so a version in use is never freed.
// Thread-safe.
class Version {
 public:
  // Plans, places and warms `graph`. Slow: keep it off the serving threads.
  static absl::StatusOr<std::shared_ptr<Version>> Load(
      uint64_t number, Graph graph, Provenance provenance, Devices& devices,
      const PlacementOptions& options);

  uint64_t number() const { return number_; }
  const Provenance& provenance() const { return provenance_; }
  const std::string& digest() const { return digest_; }
  const Placement& placement() const { return placement_; }
  Executable& executable() const { return *placement_.executable; }
  const Plan& plan() const { return plan_; }
  const Graph& graph() const { return *plan_.graph; }
  bool recurrent() const { return plan_.state_size() > 0; }

  // Steps have lanes of their own, made at load, so none waits for an Evaluate
  // or allocates.
  LanePool& step_lanes() { return step_lanes_; }
  LanePool& evaluation_lanes() { return evaluation_lanes_; }

  double EstimateSeconds(int64_t rows) const {
    return placement_.seconds_per_batch +
           placement_.seconds_per_row * static_cast<double>(rows);
  }

  // Whether one request's tensors suit both versions.
  bool HasSamePorts(const Version& other) const;

  // The sessions whose last step ran here.
  std::atomic<int64_t>& sessions() { return sessions_; }

 private:
  Version(uint64_t number, Provenance provenance, Placement placement);
  absl::Status Warm();

  const uint64_t number_;
  const Provenance provenance_;
  const Placement placement_;
  const Plan& plan_;
  const std::string digest_;
  LanePool step_lanes_;
  LanePool evaluation_lanes_;
  std::atomic<int64_t> sessions_ = 0;
};

using VersionPtr = std::shared_ptr<Version>;

}  // namespace reflexd
