#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "server/replay/uploaded_arrays.h"

namespace reflexd {

// What a recording says of one step, apart from its ports.
struct UploadedStep {
  int64_t row = 0;  // Its place in the arrays.
  int64_t session = 0;
  uint64_t step = 0;
  uint64_t version = 0;
  // The first release did not record these three.
  std::optional<uint64_t> revision;
  double time = 0;
  GuardSet clamped = 0;

  bool explored = false;
  std::optional<uint64_t> step_key;  // Unless no noise could enter it.

  bool started = false;
  bool gap = false;     // Steps before it are missing.
  bool resets = false;  // It does not go on from the state of the step before.
  bool ends_episode = false;
  int64_t state_index = -1;
};

// The arrays of DownloadRecording, read as sessions of steps. It borrows them.
class UploadedRecording {
 public:
  // `sessions` is the number of their names. `share` grows by its memory.
  static absl::StatusOr<UploadedRecording> Of(const UploadedArrays& arrays,
                                              size_t sessions,
                                              const ModelSnapshot& model,
                                              MemoryBudget::Share& share);

  // [N], or [T, N] if the model that was recorded had state.
  const Shape& leading_axes() const { return leading_; }
  bool recurrent() const { return leading_.size() == 2; }

  // For each session, its rows in the order of its steps.
  const std::vector<std::vector<int64_t>>& sessions() const {
    return sessions_;
  }
  UploadedStep StepAt(int64_t row) const;

  // Null if the recording has no such array. Another shape is refused.
  absl::StatusOr<const UploadedArray*> FindPort(const std::string& name,
                                                const Shape& row_shape) const;
  // Fills `state` with the one that the step ran from, which it must have.
  absl::Status ReadState(const UploadedStep& step,
                         absl::Span<float> state) const;

 private:
  explicit UploadedRecording(const UploadedArrays& arrays) : arrays_(&arrays) {}

  absl::Status FindColumns(const ModelSnapshot& model);
  absl::Status CheckRow(int64_t row) const;

  const UploadedArrays* arrays_;
  Shape leading_;
  std::vector<std::vector<int64_t>> sessions_;

  // The first four are never null.
  const UploadedArray* session_ = nullptr;
  const UploadedArray* step_ = nullptr;
  const UploadedArray* version_ = nullptr;
  const UploadedArray* started_ = nullptr;
  const UploadedArray* revision_ = nullptr;
  const UploadedArray* time_ = nullptr;
  const UploadedArray* clamped_ = nullptr;
  const UploadedArray* explored_ = nullptr;
  const UploadedArray* step_key_ = nullptr;
  const UploadedArray* gap_ = nullptr;
  const UploadedArray* terminated_ = nullptr;
  const UploadedArray* truncated_ = nullptr;
  const UploadedArray* mask_ = nullptr;
  const UploadedArray* resets_ = nullptr;
  const UploadedArray* state_index_ = nullptr;
  const UploadedArray* states_ = nullptr;
  const UploadedArray* state_sizes_ = nullptr;
};

}  // namespace reflexd
