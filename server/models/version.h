#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "core/devices/devices.h"
#include "core/formats/interface.h"
#include "core/plan/lane_pool.h"
#include "server/models/gatherer.h"
#include "server/models/input_features.h"
#include "server/models/observation_sample.h"
#include "server/observe/clock.h"

namespace reflexd {

// A version's normalization statistics at one time. Immutable.
struct Revision {
  Revision(uint64_t number, Graph graph);

  uint64_t number;
  Graph graph;  // The version's, with these statistics.
  Normalizers normalizers;
  uint32_t statistics_id;  // See StatisticsId.
};

using RevisionPtr = std::shared_ptr<const Revision>;

// One set of weights, ready to run, with the slab of its sessions' state.
// Requests and sessions share ownership, so a version in use is never freed.
// Thread-safe.
class Version {
 public:
  // Plans, places and warms `graph`. Slow: keep it off the serving threads.
  static absl::StatusOr<std::shared_ptr<Version>> Load(
      Graph graph, Devices& devices, const PlacementOptions& options);
  static absl::StatusOr<std::shared_ptr<Version>> Load(
      std::shared_ptr<const Plan> plan, Devices& devices,
      const PlacementOptions& options);

  uint64_t number() const { return number_; }
  // Once, before it is shared: only a version that loaded takes a number.
  void set_number(uint64_t number) { number_ = number; }
  const std::string& digest() const { return digest_; }
  // The StatisticsId of revision 0.
  uint32_t uploaded_statistics_id() const { return uploaded_statistics_id_; }
  const Placement& placement() const { return placement_; }
  Executable& executable() const { return *placement_.executable; }
  const Plan& plan() const { return plan_; }
  const Graph& graph() const { return *plan_.graph; }
  bool recurrent() const { return recurrent_; }
  const Interface& interface() const { return interface_; }

  // Steps have lanes of their own, made at load, so none waits for an Evaluate
  // or allocates.
  LanePool& step_lanes() { return step_lanes_; }
  LanePool& evaluation_lanes() { return evaluation_lanes_; }

  double EstimateSeconds(int64_t rows) const {
    return placement_.seconds_per_batch +
           placement_.seconds_per_row * static_cast<double>(rows);
  }

  // Equal for versions whose ports have the same names, shapes and elements. It
  // is the same in every release, since state tokens hold it.
  uint64_t ports_id() const { return ports_id_; }
  // Whether one request's tensors suit both versions.
  bool HasSamePorts(const Version& other) const {
    return ports_id_ == other.ports_id_;
  }

  // The one in force. A batch takes it once, so none sees half a change.
  RevisionPtr revision() const;
  void set_revision(RevisionPtr revision);
  // How many Normalizers::values it has, or 0 while they are the uploaded ones.
  int64_t revised_values() const { return revised_values_; }
  const std::vector<Standardizer>& standardizers() const {
    return standardizers_;
  }
  // Slow at its first call.
  const absl::StatusOr<std::vector<InputFeature>>& input_features() const;
  // Empty unless its file names the features of that standardizer.
  const ElementNames& FeatureNames(size_t node) const;

  // Call it for each row that ran and was committed, in the order of its
  // session's steps and from any thread. Its inputs are row `row` of each
  // port's values, `robot` is a hash of the session's owner and id, and
  // `started` says whether it began an episode. It allocates nothing and,
  // unless the version is gathering, takes no lock for most rows.
  void Observe(absl::Span<const float* const> ports, int64_t row,
               uint64_t robot, bool started) {
    sample_.Offer(ports, row, robot, started);
    if (gatherer_.on()) gatherer_.Add(ports, row, robot);
  }
  // Empty for a version without a standardizer.
  const ObservationSample& sample() const { return sample_; }
  Gatherer& gatherer() { return gatherer_; }
  void set_gathering(bool on);

  // When it last ran something; TimePoint::min() if it never has.
  TimePoint last_used() const { return last_used_; }
  void MarkUsed(TimePoint now) {
    last_used_.store(now, std::memory_order_relaxed);
  }

  // The sessions whose last step ran here.
  std::atomic<int64_t>& sessions() { return sessions_; }
  const std::atomic<int64_t>& sessions() const { return sessions_; }

 private:
  Version(Placement placement, Interface interface);
  absl::Status Warm();

  uint64_t number_ = 0;
  const Placement placement_;
  const Plan& plan_;
  const bool recurrent_ = plan_.state_size() > 0;  // Each row asks, often.
  const Interface interface_;
  const uint64_t ports_id_;
  const std::string digest_;
  const uint32_t uploaded_statistics_id_;
  LanePool step_lanes_;
  LanePool evaluation_lanes_;
  std::atomic<int64_t> sessions_ = 0;
  std::atomic<int64_t> revised_values_ = 0;
  std::atomic<TimePoint> last_used_ = TimePoint::min();
  const std::vector<Standardizer> standardizers_;
  mutable std::once_flag input_features_found_;
  mutable absl::StatusOr<std::vector<InputFeature>> input_features_;
  Gatherer gatherer_;
  ObservationSample sample_;
  mutable Mutex mutex_;
  RevisionPtr revision_ ABSL_GUARDED_BY(mutex_);
};

using VersionPtr = std::shared_ptr<Version>;

}  // namespace reflexd
