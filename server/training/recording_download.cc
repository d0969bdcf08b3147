#include "server/training/recording_download.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr int kNamesInAMessage = 4096;

template <typename T>
void AppendRaw(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

}  // namespace

absl::Status RecordingDownload::Start(const std::string& model) {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(model));
  // While they are sent, the rows may outlive their place in the recording.
  RETURN_IF_ERROR(share_.Grow(kMaxRecordingBytes));
  rows_ = stepper->recorder().Read();
  if (rows_.empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "model %s %s", Quote(model),
        stepper->recorder().on() ? "has served no step since it began to record"
                                 : "does not record; set its record-rows"));
  }
  LayOut(rows_[0]->ports->recurrent);
  ListArrays(*rows_[0]->ports);
  return absl::OkStatus();
}

void RecordingDownload::LayOut(bool recurrent) {
  std::map<std::pair<absl::string_view, absl::string_view>, int64_t> numbers;
  std::vector<int64_t> lengths;
  for (const auto& row : rows_) {
    const auto [entry, added] =
        numbers.emplace(std::pair<absl::string_view, absl::string_view>(
                            row->owner, row->session),
                        std::ssize(sessions_));
    if (added) {
      sessions_.push_back(row->session);
      lengths.push_back(0);
    }
    ++lengths[entry->second];
    cells_.push_back({row.get(), entry->second, added || row->started});
  }
  leading_ = {std::ssize(cells_)};
  if (!recurrent) return;

  // A session starts a new column if it does not fit the last, so at most half
  // of the cells are padding.
  const int64_t steps = std::ranges::max(lengths);
  struct Place {
    int64_t step;
    int64_t column;
  };
  std::vector<Place> places;
  Place free{0, 0};
  for (const int64_t length : lengths) {
    if (free.step + length > steps) free = {0, free.column + 1};
    places.push_back(free);
    free.step += length;
  }
  leading_ = {steps, free.column + 1};
  std::vector<Cell> grid(ElementCount(leading_));
  for (const Cell& cell : cells_) {
    Place& place = places[cell.session];
    grid[place.step++ * leading_[1] + place.column] = cell;
  }
  cells_ = std::move(grid);
}

void RecordingDownload::ListArrays(const Recorder::Ports& ports) {
  // A port keeps its name, so whatever else would have had it gets a suffix.
  const auto add = [&](Column column) {
    while (std::ranges::count(arrays_, column.name, &Column::name) > 0)
      column.name += "_";
    arrays_.push_back(std::move(column));
  };
  size_t offset = 0;
  for (const auto& [name, shape] : ports.all) {
    const size_t bytes = ElementCount(shape) * sizeof(float);
    add({name, shape, api::DATA_TYPE_FLOAT32,
         [offset, bytes](const Cell& cell, std::string& out) {
           if (cell.row == nullptr) return void(out.append(bytes, '\0'));
           out.append(
               reinterpret_cast<const char*>(cell.row->values.data()) + offset,
               bytes);
         }});
    offset += bytes;
  }
  const auto add_flag = [&](const char* name, bool (*flag)(const Cell&)) {
    add({name,
         {},
         api::DATA_TYPE_BOOL,
         [flag](const Cell& cell, std::string& out) {
           out += static_cast<char>(cell.row != nullptr && flag(cell));
         }});
  };
  const auto add_number = [&](const char* name,
                              uint64_t (*number)(const Cell&)) {
    add({name,
         {},
         api::DATA_TYPE_INT64,
         [number](const Cell& cell, std::string& out) {
           AppendRaw(out, cell.row != nullptr
                              ? static_cast<int64_t>(number(cell))
                              : -1);
         }});
  };
  if (ports.recurrent) {
    add_flag("resets", [](const Cell& cell) { return cell.reset; });
    add_flag("mask", [](const Cell&) { return true; });
  }
  add_flag("started", [](const Cell& cell) { return cell.row->started; });
  add_number("session", [](const Cell& cell) {
    return static_cast<uint64_t>(cell.session);
  });
  add_number("step", [](const Cell& cell) { return cell.row->step; });
  add_number("version", [](const Cell& cell) { return cell.row->version; });
}

absl::StatusOr<bool> RecordingDownload::Next(
    const api::DownloadRecordingRequest& request,
    api::DownloadRecordingResponse& message) {
  if (rows_.empty()) RETURN_IF_ERROR(Start(request.model()));
  if (array_ == arrays_.size()) {
    while (session_ < sessions_.size() &&
           message.session_names_size() < kNamesInAMessage) {
      message.add_session_names(std::string(sessions_[session_++]));
    }
    return message.session_names_size() > 0;
  }
  const Column& array = arrays_[array_];
  api::Tensor& piece = *message.add_arrays();
  piece.set_name(array.name);
  piece.set_dtype(array.dtype);
  if (cell_ == 0 && byte_ == 0) {
    piece.mutable_shape()->Add(leading_.begin(), leading_.end());
    piece.mutable_shape()->Add(array.row_shape.begin(), array.row_shape.end());
  }
  std::string& raw = *piece.mutable_raw();
  std::string one;
  while (cell_ < cells_.size() && std::ssize(raw) < kChunkBytes) {
    one.clear();
    array.append(cells_[cell_], one);
    const size_t taken =
        std::min<size_t>(one.size() - byte_, kChunkBytes - raw.size());
    raw.append(one, byte_, taken);
    byte_ = (byte_ + taken) % one.size();
    if (byte_ == 0) ++cell_;
  }
  if (cell_ == cells_.size()) {
    ++array_;
    cell_ = 0;
  }
  return true;
}

}  // namespace reflexd
