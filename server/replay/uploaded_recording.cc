#include "server/replay/uploaded_recording.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

std::set<std::string> PortNamesOf(const ModelSnapshot& model) {
  std::set<std::string> names;
  for (const auto& [number, version] : model.versions) {
    for (const Port& port : version->graph().inputs()) names.insert(port.name);
    for (const Port& port : version->graph().outputs()) names.insert(port.name);
  }
  return names;
}

bool IsSet(const UploadedArray* flags, int64_t row) {
  return flags != nullptr && flags->Real(row) != 0;
}

}  // namespace

absl::StatusOr<UploadedRecording> UploadedRecording::Of(
    const UploadedArrays& arrays, size_t sessions, const ModelSnapshot& model,
    MemoryBudget::Share& share) {
  RETURN_IF_ERROR(arrays.CheckWhole());
  UploadedRecording recording(arrays);
  RETURN_IF_ERROR(recording.FindColumns(model));
  const int64_t rows = ElementCount(recording.leading_);
  // A growing vector may hold twice what it uses.
  RETURN_IF_ERROR(TakeReplayMemory(share, 2 * rows * int64_t{sizeof rows}));
  recording.sessions_.resize(sessions);
  const int64_t columns = recording.recurrent() ? recording.leading_[1] : 1;
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = column; row < rows; row += columns) {
      GiveWay();
      if (recording.mask_ != nullptr && !IsSet(recording.mask_, row)) continue;
      RETURN_IF_ERROR(recording.CheckRow(row));
      recording.sessions_[recording.session_->Integer(row)].push_back(row);
    }
  }
  return recording;
}

absl::Status UploadedRecording::FindColumns(const ModelSnapshot& model) {
  const std::set<std::string> ports = PortNamesOf(model);
  // A port keeps its name, and the array that would have had it gets a suffix.
  const auto find = [&](std::string name) -> const UploadedArray* {
    while (ports.contains(name) && arrays_->Find(name + "_") != nullptr)
      name += '_';
    return arrays_->Find(name);
  };
  const struct {
    const char* name;
    const UploadedArray*& array;
    bool required = false;
  } columns[] = {{"session", session_, true},
                 {"step", step_, true},
                 {"version", version_, true},
                 {"started", started_, true},
                 {"revision", revision_},
                 {"time", time_},
                 {"clamped", clamped_},
                 {"explored", explored_},
                 {"step_key", step_key_},
                 {"gap", gap_},
                 {"terminated", terminated_},
                 {"truncated", truncated_},
                 {"mask", mask_},
                 {"resets", resets_},
                 {"state_index", state_index_}};
  for (const auto& [name, array, required] : columns) {
    array = find(name);
    if (array == nullptr && required) {
      return Invalid(
          "it has no array '%s', so it is no recording; make one with "
          "`reflexctl recording`",
          name);
    }
    if (array == nullptr) continue;
    if (leading_.empty()) leading_ = array->shape;
    if (array->shape == leading_ && leading_.size() <= 2) continue;
    if (!required && ports.contains(name)) {
      array = nullptr;
      continue;
    }
    return Invalid(
        "array '%s' has the shape %s; it needs that of 'session', which is [N] "
        "or [T, N]",
        name, ShapeText(array->shape));
  }
  if (step_key_ != nullptr && step_key_->dtype != api::DATA_TYPE_INT64) {
    if (!ports.contains("step_key"))
      return Invalid("array 'step_key' has lost bits; keep it as int64");
    step_key_ = explored_ = nullptr;
  }
  states_ = find("states");
  state_sizes_ = find("state_sizes");
  return absl::OkStatus();
}

absl::Status UploadedRecording::CheckRow(int64_t row) const {
  const int64_t session = session_->Integer(row);
  if (session < 0 || session >= std::ssize(sessions_)) {
    return Invalid(
        "array 'session' has %g, but there are %d 'session_names'; keep the "
        "recording's own",
        session_->Real(row), sessions_.size());
  }
  if (version_->Integer(row) < 1) {
    return Invalid("array 'version' has %g, but versions count from 1",
                   version_->Real(row));
  }
  if (time_ != nullptr && !std::isfinite(time_->Real(row)))
    return Invalid("array 'time' has %g, which is no time", time_->Real(row));
  return absl::OkStatus();
}

UploadedStep UploadedRecording::StepAt(int64_t row) const {
  UploadedStep step{
      .row = row,
      .session = session_->Integer(row),
      .step = static_cast<uint64_t>(step_->Integer(row)),
      .version = static_cast<uint64_t>(version_->Integer(row)),
      .explored = IsSet(explored_, row),
      .started = IsSet(started_, row),
      .gap = IsSet(gap_, row),
      .resets = IsSet(resets_, row),
      .ends_episode = IsSet(terminated_, row) || IsSet(truncated_, row)};
  if (revision_ != nullptr && revision_->Integer(row) >= 0)
    step.revision = revision_->Integer(row);
  if (time_ != nullptr) step.time = time_->Real(row);
  if (clamped_ != nullptr)
    step.clamped = static_cast<GuardSet>(clamped_->Integer(row));
  if (step_key_ != nullptr && step_key_->Integer(row) != 0)
    step.step_key = step_key_->Integer(row);
  if (state_index_ != nullptr) step.state_index = state_index_->Integer(row);
  return step;
}

absl::StatusOr<const UploadedArray*> UploadedRecording::FindPort(
    const std::string& name, const Shape& row_shape) const {
  const UploadedArray* array = arrays_->Find(name);
  Shape shape = leading_;
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  if (array == nullptr || array->shape == shape) return array;
  return Invalid(
      "array %s has the shape %s, but its port needs %s; replay on a version "
      "with the recording's ports",
      Quote(name), ShapeText(array->shape), ShapeText(shape));
}

absl::Status UploadedRecording::ReadState(const UploadedStep& step,
                                          absl::Span<float> state) const {
  const int64_t index = step.state_index;
  if (states_ == nullptr || states_->shape.size() != 2 ||
      index >= states_->shape[0]) {
    return Invalid(
        "'state_index' is %d, but 'states' has no such row; keep that array "
        "whole",
        index);
  }
  const int64_t width = states_->shape[1];
  const int64_t size =
      state_sizes_ != nullptr && index < ElementCount(state_sizes_->shape)
          ? std::min(width, state_sizes_->Integer(index))
          : width;
  if (size != std::ssize(state)) {
    return Invalid(
        "its state has %d values, but version %d keeps %d; replay on the "
        "server that made the recording",
        size, step.version, state.size());
  }
  states_->Read(index * width, state);
  if (FindNonFinite(state)) return Invalid("its state is not finite");
  return absl::OkStatus();
}

}  // namespace reflexd
