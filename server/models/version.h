#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "core/devices/devices.h"
#include "core/formats/interface.h"
#include "core/plan/lane_pool.h"
#include "server/models/explorer.h"
#include "server/models/gatherer.h"
#include "server/models/input_features.h"
#include "server/models/observation_sample.h"
#include "server/observe/clock.h"

namespace reflexd {

// A job that learns from rewards serves its newest weights as a version that is
// not stored. Its number is the same on every replica and after a restart. The
// billions are its Version::output_sizes_id, so that tokens and reports still
// tell what kind of action a robot got when the job is gone.
inline constexpr uint64_t kFirstLearningVersion = 1'000'000'000;
inline uint64_t OutputSizesIdOfLearning(uint64_t number) {
  return number / kFirstLearningVersion;
}
inline bool IsLearningVersion(uint64_t number) {
  return number >= kFirstLearningVersion;
}

// A version's normalization statistics at one time, or for a learning version
// also its weights. Immutable.
struct Revision {
  Revision(uint64_t number, Graph graph);
  Revision(uint64_t number, Graph graph, std::unique_ptr<Explorer> weights);

  uint64_t number;
  Graph graph;  // The version's, with these statistics.
  Normalizers normalizers;
  // See StatisticsId. A learning version's stands for its weights too.
  uint32_t statistics_id;
  std::unique_ptr<Explorer> weights;  // Null but for a learning version.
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

  // A learning version always explores. Its digest follows from `job_id` alone,
  // so that its sessions and their tokens outlast changes of its weights.
  static absl::StatusOr<std::shared_ptr<Version>> LoadForLearning(
      Graph policy, uint64_t revision, absl::string_view job_id,
      Devices& devices, const PlacementOptions& options);
  // Gives a learning version other weights, from its next batch on. `policy`
  // keeps its ports, layers and states, and `revision` is a new number.
  absl::Status SetWeights(Graph policy, uint64_t revision);
  bool learning() const { return IsLearningVersion(number_); }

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

  // Whether a step's result may depend on its key.
  bool IsKeyed(bool explores) const { return explores || plan_.draws; }
  // Whether exploring changes its actions, or why its trainer's noise cannot be
  // sampled. Slow at its first call.
  const absl::StatusOr<bool>& has_noise() const;
  // Compiles the model with its noise, if it has any. It is slow at its first
  // call, and a version that nobody explores never pays for it.
  absl::Status PrepareToExplore();
  bool ready_to_explore() const {
    return ready_to_explore_.load(std::memory_order_acquire);
  }
  // What runs a step in place of `executable`, or null. One that explores needs
  // `ready_to_explore`.
  Explorer* ExplorerFor(const Revision& revision, bool explores) const {
    if (revision.weights != nullptr) return revision.weights.get();
    return explores ? explorer_.get() : nullptr;
  }
  // For running a stored version's steps again. It prepares what it needs.
  absl::StatusOr<LanePool::Lease> AcquireEvaluationLane(bool explores);
  // Device memory now held for weights, lanes and state.
  int64_t bytes() const;

  double EstimateSeconds(int64_t rows) const {
    return placement_.seconds_per_batch +
           placement_.seconds_per_row * static_cast<double>(rows);
  }

  // Equal for versions whose ports have the same names, shapes and elements. It
  // is the same in every release, since state tokens hold it.
  uint64_t ports_id() const { return ports_id_; }
  // Equal for versions whose outputs have the same sizes. It is from 1 to a
  // million, and the same in every release, since version numbers hold it.
  uint64_t output_sizes_id() const { return output_sizes_id_; }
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
  void Observe(absl::Span<const InputValues> ports, int64_t row, uint64_t robot,
               bool started) {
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
  Version(Placement placement, Interface interface, std::string digest);
  static absl::StatusOr<std::shared_ptr<Version>> LoadAs(
      std::string digest, std::shared_ptr<const Plan> plan, Devices& devices,
      const PlacementOptions& options);
  absl::Status Warm();

  uint64_t number_ = 0;
  const Placement placement_;
  const Plan& plan_;
  const bool recurrent_ = plan_.state_size() > 0;  // Each row asks, often.
  const Interface interface_;
  const uint64_t ports_id_;
  const uint64_t output_sizes_id_;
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
  mutable std::once_flag noise_found_;
  mutable absl::StatusOr<bool> has_noise_;
  Mutex preparing_;
  std::unique_ptr<Explorer> explorer_;  // Set once, before the flag.
  std::atomic<bool> ready_to_explore_ = false;
  mutable Mutex mutex_;
  RevisionPtr revision_ ABSL_GUARDED_BY(mutex_);
  // Kept until the next change, so that a step seldom has to free weights.
  RevisionPtr replaced_weights_ ABSL_GUARDED_BY(mutex_);
};

using VersionPtr = std::shared_ptr<Version>;

}  // namespace reflexd
