// `recording`.

#include "client/arrays/npz_writer.h"
#include "client/cli/connection.h"
#include "client/cli/output_file.h"
#include "client/cli/progress.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

class RecordingCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    output_.Declare(arguments);
  }

  absl::Status Run(const Settings& settings) override {
    RETURN_IF_ERROR(output_.Check());
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    RETURN_IF_ERROR((server.Stream<api::DownloadRecordingRequest,
                                   api::DownloadRecordingResponse>(
        Connection::Resend::kNo,
        [&](client::Call& call) { return Receive(call); })));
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
  absl::Status Receive(client::Call& call) {
    Progress progress("downloading", Progress::Unit::kBytes);
    call.Write(request_);
    uint64_t received = 0;
    for (api::DownloadRecordingResponse message; call.Read(message);) {
      sessions_.insert(sessions_.end(), message.session_names().begin(),
                       message.session_names().end());
      for (const api::Tensor& piece : message.arrays()) {
        arrays::RawArray& array = arrays_[piece.name()];
        array.type = piece.dtype() == api::DATA_TYPE_BOOL    ? "|b1"
                     : piece.dtype() == api::DATA_TYPE_INT64 ? "<i8"
                                                             : "<f4";
        if (array.shape.empty())
          array.shape.assign(piece.shape().begin(), piece.shape().end());
        array.bytes += piece.raw();
        progress.Show(received += piece.raw().size(), 0);
      }
    }
    return absl::OkStatus();
  }

  api::DownloadRecordingRequest request_;
  OutputFile output_;
  std::map<std::string, arrays::RawArray> arrays_;
  std::vector<std::string> sessions_;
};

}  // namespace

std::unique_ptr<Command> NewRecordingCommand() {
  return std::make_unique<RecordingCommand>();
}

}  // namespace reflexd::cli
