#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "server/models/guard_settings.h"
#include "server/models/version.h"

namespace reflexd {

// What guards made of one row.
struct GuardVerdict {
  GuardSet broken = 0;
  absl::Status refusal;  // OK if they clamp.
};

// A model's guards, fitted to one version. Rows are in that version's order of
// joints. Immutable.
class Guards {
 public:
  // Refuses settings that do not fit the version, which must outlive the
  // result.
  static absl::StatusOr<std::shared_ptr<const Guards>> Fit(
      const GuardSettings& settings, const Version& version);
  // The same, but `output` is a chunk whether or not the version says so. Empty
  // means the action.
  static absl::StatusOr<std::shared_ptr<const Guards>> FitChunk(
      const GuardSettings& settings, const Version& version,
      absl::string_view output);

  bool bounds_inputs() const { return !features_.empty(); }
  bool bounds_action() const { return !lowest_.empty(); }
  // From one step to the next. A chunk's change is bounded within the chunk,
  // since only the robot knows how much of the last one it has played.
  bool bounds_change() const { return !change_.empty() && horizon_ == 0; }
  bool needs_chunk_session() const { return !change_.empty() && horizon_ > 0; }

  // The actions in a chunk, or 0 if the action is not one.
  int64_t horizon() const { return horizon_; }
  // For each element of the action's port, or empty.
  const std::vector<float>& lowest() const { return lowest_; }
  const std::vector<float>& highest() const { return highest_; }
  const std::vector<float>& change() const { return change_; }
  bool refuses() const { return refuses_; }

  // These three are for guards that bound the action.
  size_t action_port() const { return action_port_; }
  size_t action_size() const { return lowest_.size(); }
  // Where the action starts among all of a row's outputs.
  size_t action_offset() const { return action_offset_; }

  // Judges row `row` of each port's values.
  GuardVerdict CheckInputs(const Revision& revision,
                           absl::Span<const InputValues> ports,
                           int64_t row) const;
  void ClampInputs(const Revision& revision, absl::Span<float* const> ports,
                   int64_t row) const;

  // Fills `pose` with what an episode's first action is bounded from. That is
  // nothing unless the version reads the joints' positions.
  void ReadPose(absl::Span<const InputValues> ports, int64_t row,
                std::vector<float>& pose) const;
  // `before` is the robot's last action, its pose, or empty. Where the bound on
  // change cannot be kept within the action's range, the range wins.
  GuardVerdict ClampAction(absl::Span<const float> before, float* action) const;

 private:
  Guards(const Version& version, bool refuses)
      : version_(version), refuses_(refuses) {}

  absl::Status FitAction(const GuardSettings& settings);
  absl::Status FitBounds(const GuardSettings& settings);
  absl::Status FitPose();
  absl::Status FitInputs(const std::vector<float>& bounds);
  absl::Status RefusalOfAction(size_t element, float value, GuardSet broken,
                               float before) const;

  const Version& version_;
  const bool refuses_;

  size_t action_port_ = 0;
  size_t action_offset_ = 0;
  int64_t horizon_ = 0;
  std::vector<float> lowest_;
  std::vector<float> highest_;
  std::vector<float> change_;
  std::vector<uint32_t> pose_elements_;  // Of the input `pose_port_`.
  size_t pose_port_ = 0;

  std::vector<InputFeature> features_;
  std::vector<float> deviations_;  // For each of `features_`.
};

// `settings`, whose lists of bounds are for the elements of `from`, with those
// lists in the order of `to`. Where either has no names, a list stays as it is.
absl::StatusOr<GuardSettings> CarryOver(GuardSettings settings,
                                        const Version& from, const Version& to);

// A copy of some rows of inputs, for guards to clamp. Reusing one allocates
// nothing.
class ClampedInputs {
 public:
  void Clear() { ports_.clear(); }
  // Copies the ports of `sent` that the guards of `plan` may clamp, each only
  // once after Clear. That spares pixels, since they are whole numbers.
  absl::Span<float* const> Edit(const Plan& plan,
                                absl::Span<const InputValues> sent);
  // The copy if there is one, and otherwise `sent`.
  absl::Span<const InputValues> Or(absl::Span<const InputValues> sent) const {
    return ports_.empty() ? sent : absl::MakeConstSpan(ports_);
  }

 private:
  std::vector<std::vector<float>> values_;  // For each port.
  std::vector<float*> copies_;              // Null for a port without one.
  std::vector<InputValues> ports_;
};

}  // namespace reflexd
