#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/models/episode_runner.h"
#include "server/replay/uploaded_recording.h"

namespace reflexd {

// One version, fitted to a recording's arrays. It runs one step at a time, from
// a state of its own that no session shares. For one thread.
class VersionReplay {
 public:
  // An output port. `recorded` is null if it is not compared.
  struct Output {
    const UploadedArray* recorded = nullptr;
    absl::Span<float> values;  // Of the last Run.
  };

  // Refuses a version whose ports the recording does not have. The recording
  // and the store must outlive the result.
  static absl::StatusOr<std::unique_ptr<VersionReplay>> Fit(
      const ModelSnapshot& model, VersionPtr version, Store& store,
      const UploadedRecording& recording,
      const api::ReplayRecordingRequest& request);

  const Version& version() const { return *version_; }
  // Null without guards.
  const Guards* guards() const { return guards_.get(); }
  const std::vector<Output>& outputs() const { return outputs_; }

  // Chooses the statistics for the steps that follow. Where that revision is
  // gone or unknown, it takes those in force, and returns whether that is as
  // good.
  absl::StatusOr<bool> UseRevision(std::optional<uint64_t> number);
  void UseRevisionInForce() { revision_ = in_force_; }

  void ResetState() { runner_.ResetState(); }
  absl::Status LoadState(const UploadedStep& step);

  // Runs the step's inputs through their guards and the model. The verdict
  // refuses a result that is not finite.
  absl::StatusOr<GuardVerdict> Run(const UploadedStep& step);
  // Goes on from the state that the last Run reached.
  void KeepState() { runner_.KeepState(); }

  // These three are for guards that bound the action of the last Run.
  absl::Span<float> action() { return outputs_[guards_->action_port()].values; }
  std::vector<float> Pose() const;
  // Empty if the recording lacks it.
  std::vector<float> RecordedAction(const UploadedStep& step) const;

 private:
  VersionReplay(std::string model, VersionPtr version, Store& store,
                const UploadedRecording& recording);

  absl::Status FitInputs();
  absl::Status FitOutputs(const std::string& compared);
  absl::Status ReadInputs(const UploadedStep& step);

  const std::string model_;
  const VersionPtr version_;
  Store& store_;
  const UploadedRecording& recording_;
  const RevisionPtr in_force_;
  std::shared_ptr<const Guards> guards_;

  // Each session passes through the same revisions. Null for one that is gone.
  std::map<uint64_t, RevisionPtr> revisions_;
  RevisionPtr revision_;

  std::vector<const UploadedArray*> input_arrays_;
  std::vector<std::vector<float>> input_values_;
  BoundInputs inputs_;  // It points to `input_values_`.
  ClampedInputs clamped_inputs_;
  std::vector<Output> outputs_;
  const UploadedArray* recorded_action_ = nullptr;
  EpisodeRunner runner_;
};

}  // namespace reflexd
