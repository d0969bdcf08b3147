// `recording`.

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "client/arrays/npz_writer.h"
#include "client/cli/connection.h"
#include "client/cli/output_file.h"
#include "client/cli/progress.h"
#include "client/cli/time_range.h"
#include "client/mcap/recording_file.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

void SetTimestamp(absl::Time time, google::protobuf::Timestamp& timestamp) {
  const timespec parts = absl::ToTimespec(time);
  timestamp.set_seconds(parts.tv_sec);
  timestamp.set_nanos(static_cast<int32_t>(parts.tv_nsec));
}

const char* NumpyTypeOf(api::DataType dtype) {
  switch (dtype) {
    case api::DATA_TYPE_BOOL:
      return "|b1";
    case api::DATA_TYPE_INT64:
      return "<i8";
    case api::DATA_TYPE_FLOAT64:
      return "<f8";
    default:
      return "<f4";
  }
}

class RecordingCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Sessions("--session", "Only this session; may be repeated",
                       Arguments::Count::kAny, wanted_sessions_);
    arguments.Text("--since", "TIME",
                   "Only steps from this time on: 14:01, 2025-03-09T14:01Z, "
                   "Unix seconds, or 5m for five minutes ago",
                   since_);
    arguments.Text("--until", "TIME", "Only steps before this time", until_);
    arguments.Choice("--format", {"auto", "npz", "mcap"},
                     "auto is MCAP for a file named *.mcap", format_);
    output_.Declare(arguments);
  }

  absl::Status Check() const override { return Times().status(); }

  absl::Status Run(const Settings& settings) override {
    RETURN_IF_ERROR(output_.Check());
    RETURN_IF_ERROR(Select());
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    RETURN_IF_ERROR((server.Stream<api::DownloadRecordingRequest,
                                   api::DownloadRecordingResponse>(
        Connection::Resend::kNo,
        [&](client::Call& call) { return Receive(call); })));
    if (format_ == "mcap" ||
        (format_ == "auto" &&
         absl::EndsWithIgnoreCase(output_.path(), ".mcap"))) {
      ASSIGN_OR_RETURN(const std::string file,
                       mcap::WriteRecording(ports_, arrays_, sessions_));
      return output_.Write(
          settings, file,
          {.format = "mcap", .numbers = {{"sessions", sessions_.size()}}});
    }
    // A port keeps its name, as it does beside the server's own arrays.
    std::string name = "session_names";
    while (arrays_.contains(name)) name += "_";
    ASSIGN_OR_RETURN(arrays_[name], arrays::TextArray(sessions_));
    ASSIGN_OR_RETURN(const std::string file, arrays::WriteNpz(arrays_));
    return output_.Write(
        settings, file,
        {.format = "npz", .numbers = {{"sessions", sessions_.size()}}});
  }

 private:
  absl::StatusOr<TimeRange> Times() const {
    return ParseTimeRange(since_, until_, absl::Now(), LocalZone());
  }

  absl::Status Select() {
    ASSIGN_OR_RETURN(const TimeRange times, Times());
    if (times.since) SetTimestamp(*times.since, *request_.mutable_since());
    if (times.until) SetTimestamp(*times.until, *request_.mutable_until());
    for (const std::string& id : wanted_sessions_) request_.add_sessions(id);
    return absl::OkStatus();
  }

  absl::Status Receive(client::Call& call) {
    Progress progress("downloading", Progress::Unit::kBytes);
    call.Write(request_);
    uint64_t received = 0;
    for (api::DownloadRecordingResponse message; call.Read(message);) {
      PrintNotices(message.notices());
      ports_.inputs.insert(ports_.inputs.end(), message.inputs().begin(),
                           message.inputs().end());
      ports_.outputs.insert(ports_.outputs.end(), message.outputs().begin(),
                            message.outputs().end());
      sessions_.insert(sessions_.end(), message.session_names().begin(),
                       message.session_names().end());
      for (const api::Tensor& piece : message.arrays()) {
        arrays::RawArray& array = arrays_[piece.name()];
        array.type = NumpyTypeOf(piece.dtype());
        if (array.shape.empty())
          array.shape.assign(piece.shape().begin(), piece.shape().end());
        array.bytes += piece.raw();
        progress.Show(received += piece.raw().size(), 0);
      }
    }
    return absl::OkStatus();
  }

  api::DownloadRecordingRequest request_;
  std::vector<std::string> wanted_sessions_;
  std::string since_;
  std::string until_;
  std::string format_ = "auto";
  OutputFile output_;
  mcap::Ports ports_;
  std::map<std::string, arrays::RawArray> arrays_;
  std::vector<std::string> sessions_;
};

}  // namespace

std::unique_ptr<Command> NewRecordingCommand() {
  return std::make_unique<RecordingCommand>();
}

}  // namespace reflexd::cli
