// `replay`.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "client/arrays/arrays.h"
#include "client/cli/connection.h"
#include "client/cli/progress.h"
#include "client/cli/replay_view.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

constexpr int64_t kReplayPieceValues = 1 << 17;
constexpr int kNamesInAMessage = 2048;

// A recording's file. It borrows the arrays.
struct RecordingFile {
  static absl::StatusOr<RecordingFile> Of(const arrays::File& file) {
    RecordingFile recording;
    for (const auto& [member, array] : file.arrays) {
      const std::string name = arrays::ArrayName(member);
      RETURN_IF_ERROR(Within("array " + Quote(name), array.status()));
      if (!array->type.IsText()) {
        if (array->size() > 0 && !array->shape.empty())
          recording.numbers[name] = &*array;
      } else if (absl::StartsWith(name, "session_names")) {
        ASSIGN_OR_RETURN(recording.sessions, array->Texts());
      }
    }
    if (!recording.sessions.empty()) return recording;
    return Invalid(
        "it has no 'session_names', so it is no recording; make one with "
        "`reflexctl recording NAME -o FILE.npz`");
  }

  std::map<std::string, const arrays::Array*> numbers;
  std::vector<std::string> sessions;
};

// Any type that the protocol lacks goes as float64, which holds it exactly.
void FillPiece(const arrays::Array& array, int64_t first, int64_t count,
               api::Tensor& piece) {
  constexpr struct {
    arrays::ElementType type;
    api::DataType dtype;
  } kSentAsTheyAre[] = {{{'f', 4}, api::DATA_TYPE_FLOAT32},
                        {{'i', 8}, api::DATA_TYPE_INT64},
                        {{'u', 1}, api::DATA_TYPE_UINT8},
                        {{'b', 1}, api::DATA_TYPE_BOOL}};
  for (const auto& [type, dtype] : kSentAsTheyAre) {
    if (type.kind != array.type.kind || type.size != array.type.size) continue;
    piece.set_dtype(dtype);
    piece.set_raw(array.bytes.substr(first * type.size, count * type.size));
    return;
  }
  std::vector<double> values(count);
  array.Read(first, absl::MakeSpan(values));
  piece.set_dtype(api::DATA_TYPE_FLOAT64);
  piece.set_raw(values.data(), values.size() * sizeof(double));
}

// It stops early if the server has refused.
void SendRecording(const RecordingFile& recording, client::Call& call) {
  api::ReplayRecordingRequest message;
  for (const std::string& name : recording.sessions) {
    message.add_session_names(name);
    if (message.session_names_size() < kNamesInAMessage &&
        &name != &recording.sessions.back())
      continue;
    if (!call.Write(message)) return;
    message.Clear();
  }
  Progress progress("uploading", Progress::Unit::kBytes);
  uint64_t sent = 0;
  for (const auto& [name, array] : recording.numbers) {
    for (int64_t first = 0; first < array->size();
         first += kReplayPieceValues) {
      message.Clear();
      api::Tensor& piece = *message.add_arrays();
      piece.set_name(name);
      if (first == 0)
        piece.mutable_shape()->Add(array->shape.begin(), array->shape.end());
      FillPiece(*array, first,
                std::min(kReplayPieceValues, array->size() - first), piece);
      if (!call.Write(message)) return;
      progress.Show(sent += piece.raw().size(), 0);
    }
  }
}

// The array that says when each row was. A port keeps its name, so that array
// may have a suffix. The first release recorded no times.
ReplayAxis AxisOf(const RecordingFile& recording, const api::Tensor& rows) {
  for (const bool is_time : {true, false}) {
    const arrays::Array* found = nullptr;
    for (std::string name = is_time ? "time" : "step";
         recording.numbers.contains(name); name += '_')
      found = recording.numbers.at(name);
    if (found == nullptr || !std::ranges::equal(found->shape, rows.shape()))
      continue;
    ReplayAxis axis{is_time, std::vector<double>(found->size())};
    found->Read(0, absl::MakeSpan(axis.values));
    return axis;
  }
  return {};
}

class ReplayCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    using Count = Arguments::Count;
    arguments.ModelName(*request_.mutable_model());
    arguments.Path("FILE", "An .npz from `reflexctl recording`", path_);
    arguments.Value("--version,--model-version", "N",
                    "The version to run (default: the one that ran each step)",
                    Count::kOptional, [this](const std::string& text) {
                      return ParseVersion(text, version_);
                    });
    arguments.Text("--port", "OUTPUT", "Compare only this output",
                   *request_.mutable_output());
    arguments.Value("--tolerance", "X",
                    "Values this close count as equal (default: equal bits)",
                    Count::kOptional, NumberInto(tolerance_));
    arguments.Switch("--unguarded", "Leave the model's guards out",
                     [this](bool on) { request_.set_unguarded(on); });
  }

  absl::Status Check() const override {
    return tolerance_ < 0 ? Invalid("--tolerance must be 0 or more")
                          : absl::OkStatus();
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    request_.set_tolerance(tolerance_);
    if (absl::EndsWithIgnoreCase(path_, ".mcap")) {
      return Invalid("%s is for viewers; save the recording as an .npz",
                     Quote(path_));
    }
    ASSIGN_OR_RETURN(const arrays::File file,
                     arrays::Load(path_, {.allows_text = true}));
    ASSIGN_OR_RETURN(const RecordingFile recording,
                     Within(Quote(path_), RecordingFile::Of(file)));
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    api::ReplayRecordingResponse response;
    RETURN_IF_ERROR(
        (server
             .Stream<api::ReplayRecordingRequest, api::ReplayRecordingResponse>(
                 Connection::Resend::kYes, [&](client::Call& call) {
                   if (call.Write(request_)) SendRecording(recording, call);
                   call.Read(response);
                   return absl::OkStatus();
                 })));
    const ReplayAxis axis = AxisOf(recording, response.differences());
    if (settings.json) {
      PrintJson(ReplayJson(std::move(response), axis));
    } else {
      PrintReplay(request_, response, axis);
    }
    return absl::OkStatus();
  }

 private:
  api::ReplayRecordingRequest request_;
  std::string path_;
  uint64_t version_ = 0;
  double tolerance_ = 0;
};

}  // namespace

std::unique_ptr<Command> NewReplayCommand() {
  return std::make_unique<ReplayCommand>();
}

}  // namespace reflexd::cli
