#include "client/cli/training_data.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/cli/model_info.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/row_arrays.h"
#include "core/base/file.h"
#include "core/base/text.h"
#include "core/formats/json.h"
#include "core/graph/recorded_arrays.h"
#include "core/graph/tensor.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

constexpr int64_t kValuesInAPiece = 1 << 18;
constexpr int64_t kMaxDescriptionBytes = 60 << 20;

// Some columns of an array that is seen as [rows, stride].
struct ArrayPart {
  const arrays::Array* array;
  Shape shape;
  int64_t first;
  int64_t width;
  int64_t stride;
};
using ArrayParts = std::map<std::string, ArrayPart>;

struct NeededArray {
  std::string name;
  Shape row;
  bool target;
};

std::vector<NeededArray> NeededArrays(const api::ModelInfo& model,
                                      const api::TrainingSettings& settings) {
  std::vector<NeededArray> needed;
  for (const api::PortInfo& port : model.inputs()) {
    needed.push_back(
        {port.name(), {port.shape().begin(), port.shape().end()}, false});
  }
  for (const api::PortInfo& port : model.outputs()) {
    if (!settings.outputs().empty() &&
        std::ranges::count(settings.outputs(), port.name()) == 0)
      continue;
    Shape& row =
        needed
            .emplace_back(NeededArray{
                port.name(), {port.shape().begin(), port.shape().end()}, true})
            .row;
    if (settings.loss() == api::LOSS_GAUSSIAN_NLL && !row.empty())
      row.back() = (row.back() + 1) / 2;
  }
  return needed;
}

// What a CSV's header may name.
std::vector<arrays::CsvPort> TrainingColumns(
    const std::vector<NeededArray>& needed, bool classes) {
  std::vector<arrays::CsvPort> ports;
  for (const auto& [name, row, target] : needed) {
    std::vector<Shape>& shapes =
        ports.emplace_back(arrays::CsvPort{name, {row}}).row_shapes;
    // A class may be given by its number.
    if (classes && target && !row.empty()) shapes.emplace_back(row).back() = 1;
  }
  for (const char* name : {"mask", "weights"}) {
    if (std::ranges::count(needed, name, &NeededArray::name) > 0) continue;
    ports.push_back({name, {Shape()}, arrays::CsvPort::Use::kAboutRows});
  }
  return ports;
}

// What training reads besides the ports.
std::vector<std::string> OptionalArrays(const api::ModelInfo& model) {
  std::vector<std::string> names = {"resets", "mask", "weights",
                                    RowArrayName(model, "explored")};
  if (model.states().empty()) return names;
  for (const char* name : {"states", "state_index", "state_sizes"})
    names.push_back(RowArrayName(model, name));
  return names;
}

absl::StatusOr<ArrayParts> PartsOfArchive(
    const arrays::File& file, const std::vector<NeededArray>& needed,
    const std::vector<std::string>& optional) {
  for (const NeededArray& wanted : needed) {
    if (file.arrays.contains(wanted.name)) continue;
    return Invalid(
        "it has no array %s for the model's %s of that name; it has %s%s",
        Quote(wanted.name), wanted.target ? "output" : "input",
        absl::StrJoin(file.arrays, ", ",
                      [](std::string* out, const auto& entry) {
                        *out += Quote(entry.first);
                      }),
        wanted.target ? "; with --output, only some outputs need targets" : "");
  }
  ArrayParts parts;
  for (const auto& [name, unpacked] : file.arrays) {
    if (std::ranges::count(needed, name, &NeededArray::name) == 0 &&
        std::ranges::count(optional, name) == 0) {
      if (!IsRecordedArray(name, file.arrays)) {
        PrintNotice(absl::StrFormat("Array %s is not needed, and is ignored.",
                                    Quote(name)));
      }
      continue;
    }
    ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(name));
    if (array->shape.empty())
      return Invalid("array %s is one number; it needs a row for each example",
                     Quote(name));
    parts[name] = {array, array->shape, 0, array->size(), array->size()};
  }
  return parts;
}

absl::StatusOr<ArrayParts> PartsOfTable(const arrays::Array& table,
                                        std::vector<NeededArray> needed,
                                        bool classes) {
  const auto columns = [&] {
    int64_t count = 0;
    for (const NeededArray& wanted : needed) count += ElementCount(wanted.row);
    return count;
  };
  const int64_t given = table.shape.size() == 2 ? table.shape[1] : 0;
  if (classes && columns() != given) {
    for (NeededArray& wanted : needed) {
      if (wanted.target && !wanted.row.empty()) wanted.row.back() = 1;
    }
  }
  if (columns() != given) {
    return Invalid(
        "it has shape %s, but the model needs %d columns: %s; choose them with "
        "--columns",
        ShapeText(table.shape), columns(),
        absl::StrJoin(needed, " and then ",
                      [](std::string* out, const NeededArray& wanted) {
                        absl::StrAppendFormat(out, "%d for %s",
                                              ElementCount(wanted.row),
                                              Quote(wanted.name));
                      }));
  }
  ArrayParts parts;
  int64_t first = 0;
  for (auto& [name, row, target] : needed) {
    const int64_t width = ElementCount(row);
    row.insert(row.begin(), table.shape[0]);
    parts[name] = {&table, row, first, width, given};
    first += width;
  }
  return parts;
}

// Values [start, start + count) of a part, as float32.
std::string RawPiece(const ArrayPart& part, int64_t start, int64_t count) {
  std::vector<double> wide(count);
  for (int64_t done = 0; done < count;) {
    const int64_t column = (start + done) % part.width;
    const int64_t run = std::min(count - done, part.width - column);
    part.array->Read(
        (start + done) / part.width * part.stride + part.first + column,
        absl::MakeSpan(wide).subspan(done, run));
    done += run;
  }
  const std::vector<float> narrow(wide.begin(), wide.end());
  return {reinterpret_cast<const char*>(narrow.data()),
          narrow.size() * sizeof(float)};
}

void SendParts(const ArrayParts& parts, client::Call& call) {
  Progress progress("uploading", Progress::Unit::kBytes);
  uint64_t total = 0;
  uint64_t sent = 0;
  for (const auto& [name, part] : parts)
    total += ElementCount(part.shape) * sizeof(float);
  for (const auto& [name, part] : parts) {
    const int64_t size = ElementCount(part.shape);
    for (int64_t start = 0; start == 0 || start < size;
         start += kValuesInAPiece) {
      api::UploadDatasetRequest request;
      api::Tensor& piece = *request.add_arrays();
      piece.set_name(name);
      if (start == 0)
        piece.mutable_shape()->Add(part.shape.begin(), part.shape.end());
      piece.set_raw(
          RawPiece(part, start, std::min(kValuesInAPiece, size - start)));
      // The server has refused, and the call's status has its reason.
      if (!call.Write(request)) return;
      progress.Show(sent += piece.raw().size(), total);
    }
  }
}

absl::StatusOr<std::string> UploadParts(const Connection& server,
                                        const std::string& path,
                                        const ArrayParts& parts) {
  api::UploadDatasetRequest first;
  first.set_request_id(RandomRequestId());
  api::Dataset dataset;
  RETURN_IF_ERROR(Within(Quote(path),
                         server.Stream<api::UploadDatasetRequest, api::Dataset>(
                             Connection::Resend::kYes, [&](client::Call& call) {
                               if (call.Write(first)) SendParts(parts, call);
                               while (call.Read(dataset)) {
                               }
                               return absl::OkStatus();
                             })));
  return dataset.id();
}

}  // namespace

absl::StatusOr<std::string> UploadTrainingData(
    const Connection& server, const std::string& path,
    const arrays::CsvOptions& csv, const api::ModelInfo& model,
    const api::TrainingSettings& settings) {
  const std::vector<NeededArray> needed = NeededArrays(model, settings);
  const std::vector<std::string> optional = OptionalArrays(model);
  arrays::Options options{.names = optional, .csv = csv};
  for (const NeededArray& wanted : needed) options.names.push_back(wanted.name);
  const bool classes = settings.loss() == api::LOSS_CROSS_ENTROPY;
  options.csv.ports = TrainingColumns(needed, classes);
  ASSIGN_OR_RETURN(const arrays::File file, arrays::Load(path, options));
  PrintNotices(file.notices);

  if (file.is_table && !model.states().empty()) {
    return Invalid(
        "%s is a table, but the model has state and trains on sequences; save "
        "an .npz of arrays [steps, sequences, ...]",
        Quote(path));
  }
  ArrayParts parts;
  if (file.arrays.contains("")) {
    ASSIGN_OR_RETURN(const arrays::Array* table, file.Find(""));
    ASSIGN_OR_RETURN(
        parts, Within(Quote(path), PartsOfTable(*table, needed, classes)));
    for (const auto& [name, column] : file.arrays) {
      if (name.empty()) continue;
      ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(name));
      const int64_t rows = ElementCount(array->shape);
      parts[name] = {array, array->shape, 0, rows, rows};
    }
  } else {
    ASSIGN_OR_RETURN(
        parts, Within(Quote(path), PartsOfArchive(file, needed, optional)));
  }
  return UploadParts(server, path, parts);
}

absl::StatusOr<std::string> UploadRecording(const Connection& server,
                                            const std::string& path) {
  ASSIGN_OR_RETURN(const arrays::File file, arrays::Load(path));
  if (file.is_table) {
    return Invalid(
        "%s is a table, not a recording; save one with `reflexctl recording`",
        Quote(path));
  }
  ArrayParts parts;
  for (const auto& [member, unpacked] : file.arrays) {
    // These are text.
    if (!unpacked.ok() && member.starts_with("session_names")) continue;
    ASSIGN_OR_RETURN(const arrays::Array* array,
                     Within(Quote(path), file.Find(member)));
    parts[arrays::ArrayName(member)] = {array, array->shape, 0, array->size(),
                                        array->size()};
  }
  return UploadParts(server, path, parts);
}

absl::StatusOr<api::ModelInfo> ReadDescription(const std::string& path,
                                               api::StartJobRequest& request) {
  ASSIGN_OR_RETURN(const std::string text,
                   ReadFile(path, kMaxDescriptionBytes));
  if (text.find('\0') != std::string::npos) {
    return Invalid(
        "%s is no JSON description; to start from a model file, upload it and "
        "leave out --from",
        Quote(path));
  }
  ASSIGN_OR_RETURN(const Checkpoint checkpoint,
                   Within(Quote(path), ReadJson(text)));
  request.set_description(text);
  return DescribeCheckpoint(checkpoint);
}

}  // namespace reflexd::cli
