// `upload` and `download`.

#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "client/cli/connection.h"
#include "client/cli/format_arguments.h"
#include "client/cli/model_settings.h"
#include "client/cli/output_file.h"
#include "client/cli/progress.h"
#include "core/base/sha256.h"
#include "core/base/text.h"
#include "core/formats/json.h"
#include "core/formats/native.h"
#include "core/onnx/import.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Resend = Connection::Resend;

constexpr size_t kChunkBytes = 1 << 20;

void WriteImportOptions(const ImportOptions& options,
                        api::UploadCheckpointRequest& request) {
  if (options.gru_fast_tanh) request.set_gru_fast_tanh(*options.gru_fast_tanh);
  if (options.td3_head) request.set_td3_head(*options.td3_head);
  if (options.onnx.Settings().empty()) return;
  api::OnnxOptions& onnx = *request.mutable_onnx();
  for (const auto& [input, output] : options.onnx.states) {
    api::OnnxOptions::State& state = *onnx.add_states();
    state.set_input(input);
    state.set_output(output);
  }
  for (const std::string& port : options.onnx.not_state)
    onnx.add_not_state(port);
  onnx.set_hidden_state(options.onnx.hidden_state);
  onnx.set_cache_length(options.onnx.cache_length);
  if (options.onnx.batch_axis) onnx.set_batch_axis(*options.onnx.batch_axis);
  for (const auto& [name, length] : options.onnx.dimensions) {
    api::OnnxOptions::Dimension& dimension = *onnx.add_dimensions();
    dimension.set_name(name);
    dimension.set_length(length);
  }
}

// An ONNX model may have external data, which has to go with it. A zip or a
// pickle may be PyTorch's, and only this side knows the path to convert.
bool MustBeReadHere(FILE* file) {
  char bytes[16];
  const absl::string_view head(bytes,
                               std::fread(bytes, 1, sizeof(bytes), file));
  return IsOnnxModel(head) || absl::StartsWith(head, "PK") ||
         absl::StartsWith(head, "\x80\x02\x8a");
}

class UploadCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*first_.mutable_model());
    arguments.Path(
        "FILE", "A model in any format that Reflexd reads; - is standard input",
        path_);
    arguments.Switch("--hold", "Store the version without activating it",
                     [this](bool on) { first_.set_hold(on); });
    arguments.Switch("--allow-port-change",
                     "Activate it even if its inputs or outputs differ",
                     [this](bool on) { first_.set_allow_port_change(on); });
    arguments.Import(import_);
    arguments.Value("--set", "KEY=VALUE",
                    "Also change a setting, as `set` does",
                    Arguments::Count::kAny, [this](const std::string& text) {
                      return ParseSetting(text, *first_.mutable_settings());
                    });
    arguments.RequestId(*first_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    FILE* file = std::fopen(path_ == "-" ? "/dev/stdin" : path_.c_str(), "rbe");
    if (file == nullptr) return ReadError();
    const absl::Cleanup closer = [&file] { std::fclose(file); };
    struct stat info {};
    if (fstat(fileno(file), &info) != 0) return ReadError();
    // The reader knows which folders a converter takes.
    if (S_ISDIR(info.st_mode)) return ReadCheckpointFile(path_).status();
    // A pipe has no size, and cannot be read twice.
    const bool regular = S_ISREG(info.st_mode);
    if (regular) first_.set_size(info.st_size);
    WriteImportOptions(import_, first_);
    if (regular && path_ != "-" && MustBeReadHere(file)) {
      ASSIGN_OR_RETURN(whole_, ReadCheckpointFile(path_));
      FILE* memory = fmemopen(whole_.data(), whole_.size(), "rb");
      if (memory == nullptr) return ReadError();
      std::fclose(std::exchange(file, memory));
      first_.set_size(whole_.size());
    }

    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    api::UploadCheckpointResponse response;
    RETURN_IF_ERROR((server.Stream<api::UploadCheckpointRequest,
                                   api::UploadCheckpointResponse>(
        regular ? Resend::kYes : Resend::kNo, [&](client::Call& call) {
          if (regular) std::rewind(file);
          return Send(file, call, response);
        })));
    return Report(settings, response);
  }

 private:
  absl::Status ReadError() const {
    const int cause = errno;
    return absl::ErrnoToStatus(cause, "cannot read " + Quote(path_));
  }

  absl::Status Send(FILE* file, client::Call& call,
                    api::UploadCheckpointResponse& response) const {
    Progress progress("uploading", Progress::Unit::kBytes);
    api::UploadCheckpointRequest request = first_;
    Sha256 sha256;
    uint64_t sent = 0;
    for (bool last = false; !last; request.Clear()) {
      std::string& data = *request.mutable_data();
      data.resize(kChunkBytes);
      data.resize(std::fread(data.data(), 1, data.size(), file));
      if (std::ferror(file) != 0) return ReadError();
      sha256.Update(data);
      last = data.size() < kChunkBytes;
      if (last) request.set_sha256(sha256.FinishHex());
      // The server has refused, and the call's status has its reason.
      if (!call.Write(request)) break;
      progress.Show(sent += data.size(), first_.size());
    }
    progress.Say("waiting for the server to load it");
    while (call.Read(response)) {
    }
    return absl::OkStatus();
  }

  absl::Status Report(const Settings& settings,
                      const api::UploadCheckpointResponse& response) const {
    PrintReply(
        settings.json, response,
        absl::StrFormat("uploaded version %d of %s (%s)", response.version(),
                        Quote(first_.model()),
                        response.active() ? "active" : "held, not active"));
    if (!settings.json) PrintNotices(response.notices());
    if (response.active() || first_.hold()) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrFormat(
        "version %1$d is stored but not active, because its ports differ from "
        "the active version's; once the robots fit it, run `reflexctl activate "
        "%2$s %1$d --allow-port-change`",
        response.version(), first_.model()));
  }

  api::UploadCheckpointRequest first_;
  std::string path_;
  ImportOptions import_;
  std::string whole_;  // What is sent, if that is not read piece by piece.
};

class DownloadCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    target_.Declare(arguments);
    output_.Declare(arguments);
    arguments.ModelVersion(version_);
  }

  absl::Status Check() const override { return target_.Check(); }

  absl::Status Run(const Settings& settings) override {
    RETURN_IF_ERROR(output_.Check());
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    api::DownloadCheckpointResponse file;
    RETURN_IF_ERROR((server.Stream<api::DownloadCheckpointRequest,
                                   api::DownloadCheckpointResponse>(
        Resend::kYes,
        [&](client::Call& call) { return Receive(call, file); })));
    std::string& bytes = *file.mutable_data();
    if (bytes.size() != file.size() || Sha256Hex(bytes) != file.sha256()) {
      return absl::DataLossError(
          "the download does not have the size and SHA-256 that the server "
          "gave, so nothing was written; try again");
    }
    PrintNotices(file.notices());
    if (target_.format == "json") {
      ASSIGN_OR_RETURN(const Checkpoint checkpoint, ReadNative(bytes));
      bytes = WriteJson(checkpoint.graph, checkpoint.example);
    }
    return output_.Write(settings, bytes,
                         {.format = target_.format,
                          .numbers = {{"version", file.version()},
                                      {"revision", file.revision()}}});
  }

 private:
  // `file` is the first message, with the data of them all.
  absl::Status Receive(client::Call& call,
                       api::DownloadCheckpointResponse& file) const {
    Progress progress("downloading", Progress::Unit::kBytes);
    api::DownloadCheckpointRequest request;
    request.set_model(model_);
    request.set_version(version_);
    // The API's enum has the core's order, after the native format.
    const std::optional<ExportFormat> foreign = target_.foreign();
    request.set_format(foreign ? static_cast<api::CheckpointFormat>(
                                     api::CHECKPOINT_FORMAT_RLTOOLS +
                                     static_cast<int>(*foreign))
                               : api::CHECKPOINT_FORMAT_NATIVE);
    request.set_cpp_namespace(target_.cpp_namespace);
    call.Write(request);
    if (!call.Read(file)) return absl::OkStatus();
    std::string& bytes = *file.mutable_data();
    bytes.reserve(std::min<uint64_t>(file.size(), kMaxCheckpointBytes));
    progress.Show(bytes.size(), file.size());
    for (api::DownloadCheckpointResponse piece; call.Read(piece);) {
      bytes += piece.data();
      if (bytes.size() > file.size()) {
        return absl::DataLossError(
            "the server sent more than the size that it gave, so nothing was "
            "written");
      }
      progress.Show(bytes.size(), file.size());
    }
    return absl::OkStatus();
  }

  std::string model_;
  FormatArguments target_{.format = "native"};
  OutputFile output_;
  uint64_t version_ = 0;
};

}  // namespace

std::unique_ptr<Command> NewUploadCommand() {
  return std::make_unique<UploadCommand>();
}

std::unique_ptr<Command> NewDownloadCommand() {
  return std::make_unique<DownloadCommand>();
}

}  // namespace reflexd::cli
