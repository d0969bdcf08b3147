#include "server/experience/recording_download.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/time/time.h"
#include "core/base/give_way.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

constexpr int kNamesInAMessage = 4096;

// Rounded up to a microsecond, which is what the steps' times stand for.
absl::StatusOr<int64_t> NanosOf(const char* field,
                                const google::protobuf::Timestamp& time) {
  constexpr int64_t kLatestSecond = 9'000'000'000;
  if (time.nanos() < 0 || time.nanos() > 999'999'999)
    return Invalid("'%s' has %d nanoseconds", field, time.nanos());
  if (time.seconds() < 0) return 0;
  return std::min(time.seconds(), kLatestSecond) * 1'000'000'000 +
         int64_t{time.nanos() + 999} / 1000 * 1000;
}

absl::StatusOr<StepSelection> SelectionOf(
    const api::DownloadRecordingRequest& request) {
  if (request.sessions_size() > kMaxRowsPerStep) {
    return Invalid("the request names %d sessions; the limit is %d",
                   request.sessions_size(), kMaxRowsPerStep);
  }
  StepSelection selection{
      {request.sessions().begin(), request.sessions().end()}};
  for (const std::string& id : selection.sessions)
    RETURN_IF_ERROR(CheckSessionId(id));
  ASSIGN_OR_RETURN(selection.since, NanosOf("since", request.since()));
  if (request.has_until()) {
    ASSIGN_OR_RETURN(selection.until, NanosOf("until", request.until()));
  }
  if (request.has_since() && selection.until < selection.since)
    return Invalid("'until' is before 'since'; swap them");
  return selection;
}

absl::Status NothingRecorded(const api::DownloadRecordingRequest& request,
                             const StepSelection& selection,
                             const api::ModelSettings& settings,
                             const std::vector<std::string>& notices) {
  const auto text_of = [](int64_t time) {
    return absl::FormatTime("%Y-%m-%d %H:%M:%E*S UTC",
                            absl::FromUnixNanos(time), absl::UTCTimeZone());
  };
  std::string which;
  if (request.sessions_size() > 0) {
    which = request.sessions_size() == 1
                ? " of session " + Quote(request.sessions(0))
                : " of those sessions";
  }
  if (request.has_since()) which += " since " + text_of(selection.since);
  if (request.has_until()) which += " before " + text_of(selection.until);
  std::string message = "model " + Quote(request.model());
  if (!settings.record() && settings.record_rows() == 0) {
    message += " does not record; set record=on, or its record-rows";
  } else if (which.empty()) {
    message += " has served no step since it began to record";
  } else {
    message += " has no recorded step" + which;
  }
  for (const std::string& notice : notices) message += ". " + notice;
  return absl::FailedPreconditionError(message);
}

size_t ActionPortOf(const Recording& recording,
                    const std::string& action_output) {
  for (const RecordedSession& session : recording.sessions) {
    for (const RecordedStep& step : session.steps) {
      if (!step.executed.empty()) return step.executed_port;
    }
  }
  const std::vector<RecordedPorts::Port>& ports = recording.ports.outputs;
  const auto named =
      std::ranges::find(ports, action_output, &RecordedPorts::Port::name);
  return named == ports.end() ? 0 : named - ports.begin();
}

void DescribeRecordedPorts(const Recording& recording, const ModelState& model,
                           api::DownloadRecordingResponse& message) {
  const Interface* interface = nullptr;
  for (const auto& [number, kept] : model.versions) {
    if (kept->loaded->ports_id() == recording.ports.id)
      interface = &kept->loaded->interface();
  }
  const auto describe = [&](const std::vector<RecordedPorts::Port>& ports,
                            std::vector<ElementNames> Interface::*names,
                            auto& infos) {
    for (size_t i = 0; i < ports.size(); ++i) {
      api::PortInfo& info = *infos.Add();
      info.set_name(ports[i].name);
      info.mutable_shape()->Add(ports[i].shape.begin(), ports[i].shape.end());
      if (interface == nullptr) continue;
      for (const std::string& name : (interface->*names)[i])
        info.add_element_names(name);
    }
  };
  describe(recording.ports.inputs, &Interface::inputs,
           *message.mutable_inputs());
  describe(recording.ports.outputs, &Interface::outputs,
           *message.mutable_outputs());
  const size_t action =
      ActionPortOf(recording, model.record.settings().action_output());
  message.mutable_outputs(static_cast<int>(action))->set_is_action(true);
}

}  // namespace

absl::Status RecordingDownload::Start(
    const api::DownloadRecordingRequest& request,
    api::DownloadRecordingResponse& first) {
  ASSIGN_OR_RETURN(const StepSelection selection, SelectionOf(request));
  ASSIGN_OR_RETURN(const auto model, catalog_.Find(request.model()));
  const api::ModelSettings& settings = model->record.settings();
  ASSIGN_OR_RETURN(recording_,
                   recordings_.Read(request.model(), selection, share_));
  if (recording_.sessions.empty())
    return NothingRecorded(request, selection, settings, recording_.notices);

  DescribeRecordedPorts(recording_, *model, first);
  const RecordedPorts& ports = recording_.ports;
  ports.state_size > 0 ? LayOutInColumns() : LayOutByTime();
  FillTables();
  AddPorts("", rows_, ports.inputs, &RecordedStep::inputs);
  AddPorts("", rows_, ports.outputs, &RecordedStep::outputs);
  AddFacts();
  AddNoise();
  AddOutcomes(settings.action_output());
  if (ports.state_size > 0) AddStates();
  AddPorts("final_", finals_, ports.inputs, &RecordedStep::final_observation);
  return absl::OkStatus();
}

void RecordingDownload::LayOutByTime() {
  // A session keeps its order even if its replicas' clocks differ.
  std::vector<std::pair<int64_t, Cell>> timed;
  for (int32_t i = 0; i < std::ssize(recording_.sessions); ++i) {
    int64_t time = 0;
    for (const RecordedStep& step : recording_.sessions[i].steps) {
      time = std::max(time, step.time);
      timed.emplace_back(time, Cell{&step, i});
    }
  }
  std::ranges::stable_sort(timed, {}, &std::pair<int64_t, Cell>::first);
  rows_.shape = {std::ssize(timed)};
  rows_.cells.reserve(timed.size());
  for (const auto& [time, cell] : timed) rows_.cells.push_back(cell);
}

// A session starts a new column if it does not fit the last, so at most half of
// the cells are padding.
void RecordingDownload::LayOutInColumns() {
  const std::vector<RecordedSession>& sessions = recording_.sessions;
  int64_t steps = 0;
  for (const RecordedSession& session : sessions)
    steps = std::max(steps, std::ssize(session.steps));
  struct Place {
    int64_t step;
    int64_t column;
  };
  std::vector<Place> places;
  Place free{0, 0};
  for (const RecordedSession& session : sessions) {
    const int64_t length = std::ssize(session.steps);
    if (free.step + length > steps) free = {0, free.column + 1};
    places.push_back(free);
    free.step += length;
  }
  const int64_t columns = free.column + 1;
  rows_.shape = {steps, columns};
  rows_.cells.resize(steps * columns);
  for (int32_t i = 0; i < std::ssize(sessions); ++i) {
    Place place = places[i];
    for (const RecordedStep& step : sessions[i].steps)
      rows_.cells[place.step++ * columns + place.column] = {&step, i};
    GiveWay();
  }
}

void RecordingDownload::FillTables() {
  const auto add = [](const Cell& cell, Table& table) {
    table.cells.push_back(cell);
    return static_cast<int32_t>(table.cells.size() - 1);
  };
  for (Cell& cell : rows_.cells) {
    if (cell.step == nullptr) continue;
    if (!cell.step->state.empty()) cell.state_index = add(cell, states_);
    if (!cell.step->final_observation.empty())
      cell.final_index = add(cell, finals_);
  }
  for (Table* table : {&states_, &finals_})
    table->shape = {std::ssize(table->cells)};
}

void RecordingDownload::AddColumn(Column column) {
  if (column.table->cells.empty()) return;
  // A port keeps its name, so whatever else would have had it gets a suffix.
  while (std::ranges::count(arrays_, column.name, &Column::name) > 0)
    column.name += "_";
  arrays_.push_back(std::move(column));
}

void RecordingDownload::AddFloats(
    const std::string& name, const Table& table, const Shape& shape,
    const std::function<absl::Span<const float>(const RecordedStep&)>& values) {
  const size_t bytes = ElementCount(shape) * sizeof(float);
  AddColumn({name, &table, shape, api::DATA_TYPE_FLOAT32,
             [values, bytes](const Cell& cell, std::string& out) {
               const size_t end = out.size() + bytes;
               if (cell.step != nullptr) {
                 const absl::Span<const float> row = values(*cell.step);
                 out.append(reinterpret_cast<const char*>(row.data()),
                            row.size() * sizeof(float));
               }
               out.resize(end);
             }});
}

void RecordingDownload::AddPorts(
    const std::string& prefix, const Table& table,
    const std::vector<RecordedPorts::Port>& ports,
    absl::Span<const float> RecordedStep::*values) {
  size_t offset = 0;
  for (const RecordedPorts::Port& port : ports) {
    const size_t size = ElementCount(port.shape);
    AddFloats(prefix + port.name, table, port.shape,
              [=](const RecordedStep& step) {
                return (step.*values).subspan(offset, size);
              });
    offset += size;
  }
}

template <typename Number>
void RecordingDownload::AddNumbers(const char* name, const Table& table,
                                   Number (*number)(const Cell&)) {
  constexpr bool kIsInteger = std::is_same_v<Number, int64_t>;
  constexpr api::DataType kType = kIsInteger ? api::DATA_TYPE_INT64
                                  : std::is_same_v<Number, bool>
                                      ? api::DATA_TYPE_BOOL
                                      : api::DATA_TYPE_FLOAT64;
  AddColumn(
      {name, &table, {}, kType, [number](const Cell& cell, std::string& out) {
         const Number value = cell.step != nullptr
                                  ? number(cell)
                                  : static_cast<Number>(kIsInteger ? -1 : 0);
         out.append(reinterpret_cast<const char*>(&value), sizeof(value));
       }});
}

void RecordingDownload::AddFacts() {
  if (recording_.ports.state_size > 0) {
    AddNumbers<bool>("resets", rows_, [](const Cell& cell) {
      return cell.step->started || cell.state_index >= 0;
    });
    AddNumbers<bool>("mask", rows_, [](const Cell&) { return true; });
  }
  AddNumbers<bool>("started", rows_,
                   [](const Cell& cell) { return cell.step->started; });
  AddNumbers<int64_t>("session", rows_,
                      [](const Cell& cell) { return int64_t{cell.session}; });
  AddNumbers<int64_t>("step", rows_, [](const Cell& cell) {
    return static_cast<int64_t>(cell.step->step);
  });
  AddNumbers<int64_t>("version", rows_, [](const Cell& cell) {
    return static_cast<int64_t>(cell.step->version);
  });
  AddNumbers<int64_t>("revision", rows_, [](const Cell& cell) {
    return static_cast<int64_t>(cell.step->revision);
  });
  AddNumbers<double>("time", rows_, [](const Cell& cell) {
    const int64_t microseconds = cell.step->time / 1000;
    return static_cast<double>(microseconds) / 1e6;
  });
  AddNumbers<bool>("gap", rows_,
                   [](const Cell& cell) { return cell.step->gap; });
  AddNumbers<int64_t>("clamped", rows_, [](const Cell& cell) {
    return int64_t{cell.step->clamped};
  });
}

void RecordingDownload::AddNoise() {
  const auto is_keyed = [](const Cell& cell) {
    return cell.step != nullptr && cell.step->step_key;
  };
  if (std::ranges::none_of(rows_.cells, is_keyed)) return;
  AddNumbers<bool>("explored", rows_,
                   [](const Cell& cell) { return cell.step->explored; });
  AddNumbers<int64_t>("step_key", rows_, [](const Cell& cell) {
    return static_cast<int64_t>(cell.step->step_key.value_or(0));
  });
}

void RecordingDownload::AddOutcomes(const std::string& action_output) {
  AddNumbers<bool>("reported", rows_,
                   [](const Cell& cell) { return cell.step->reported; });
  AddFloats("reward", rows_, {}, [](const RecordedStep& step) {
    return absl::MakeConstSpan(&step.reward, 1);
  });
  AddNumbers<bool>("terminated", rows_,
                   [](const Cell& cell) { return cell.step->terminated; });
  AddNumbers<bool>("truncated", rows_,
                   [](const Cell& cell) { return cell.step->truncated; });

  const std::vector<RecordedPorts::Port>& outputs = recording_.ports.outputs;
  const size_t port = ActionPortOf(recording_, action_output);
  size_t offset = 0;
  for (size_t i = 0; i < port; ++i) offset += ElementCount(outputs[i].shape);
  const size_t size = ElementCount(outputs[port].shape);
  AddFloats("executed", rows_, outputs[port].shape,
            [=](const RecordedStep& step) {
              return !step.executed.empty() && step.executed_port == port
                         ? step.executed
                         : step.outputs.subspan(offset, size);
            });
  AddNumbers<int64_t>("final_index", rows_, [](const Cell& cell) {
    return int64_t{cell.final_index};
  });
}

void RecordingDownload::AddStates() {
  AddNumbers<int64_t>("state_index", rows_, [](const Cell& cell) {
    return int64_t{cell.state_index};
  });
  int64_t size = 0;
  for (const Cell& cell : states_.cells)
    size = std::max(size, std::ssize(cell.step->state));
  AddFloats("states", states_, {size},
            [](const RecordedStep& step) { return step.state; });
  AddNumbers<int64_t>("state_sizes", states_, [](const Cell& cell) {
    return int64_t{std::ssize(cell.step->state)};
  });
}

void RecordingDownload::FillPiece(api::Tensor& piece) {
  const Column& array = arrays_[array_];
  const Table& table = *array.table;
  piece.set_name(array.name);
  piece.set_dtype(array.dtype);
  if (cell_ == 0) {
    piece.mutable_shape()->Add(table.shape.begin(), table.shape.end());
    piece.mutable_shape()->Add(array.row_shape.begin(), array.row_shape.end());
  }
  while (cell_ < table.cells.size() && std::ssize(unsent_) < kChunkBytes) {
    array.append(table.cells[cell_++], unsent_);
    constexpr size_t kCellsInASlice = 256;
    if (cell_ % kCellsInASlice == 0) GiveWay();
  }
  piece.set_raw(unsent_.substr(0, kChunkBytes));
  unsent_.erase(0, kChunkBytes);
  if (cell_ < table.cells.size() || !unsent_.empty()) return;
  ++array_;
  cell_ = 0;
}

absl::StatusOr<bool> RecordingDownload::Next(
    const api::DownloadRecordingRequest& request,
    api::DownloadRecordingResponse& message) {
  if (arrays_.empty()) {
    RETURN_IF_ERROR(Start(request, message));
    message.mutable_notices()->Assign(recording_.notices.begin(),
                                      recording_.notices.end());
  }
  if (array_ < arrays_.size()) {
    FillPiece(*message.add_arrays());
    return true;
  }
  while (session_ < recording_.sessions.size() &&
         message.session_names_size() < kNamesInAMessage) {
    message.add_session_names(recording_.sessions[session_++].id);
  }
  return message.session_names_size() > 0;
}

}  // namespace reflexd
