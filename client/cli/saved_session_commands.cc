// `export` and `import`.

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/connection.h"
#include "client/cli/output_file.h"
#include "client/cli/progress.h"
#include "client/saved/rltools_sessions.h"
#include "client/saved/session_file.h"
#include "core/base/file.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Count = Arguments::Count;
using Resend = Connection::Resend;
using saved::Sessions;

constexpr size_t kMessageBytes = 1 << 20;

class ExportCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    output_.Declare(arguments);
    arguments.Choice("--format", {"reflexd", "rltools"}, "What to write",
                     format_);
    arguments.Value("--model-version", "N", "Only the sessions on this version",
                    Count::kOptional, NumberInto(version_));
  }

  absl::Status Run(const Settings& settings) override {
    RETURN_IF_ERROR(output_.Check());
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const api::ModelInfo model,
                     server.GetModel(model_, version_));
    Sessions sessions;
    RETURN_IF_ERROR(
        (server.Stream<api::ExportSessionsRequest, api::ExportSessionsResponse>(
            Resend::kYes, [&](client::Call& call) {
              sessions = Receive(call, model.sessions());
              return absl::OkStatus();
            })));
    std::ranges::sort(sessions, {}, &api::SavedSession::session);
    ASSIGN_OR_RETURN(const std::string bytes, Encode(server, sessions));
    return output_.Write(
        settings, bytes,
        {.format = format_, .numbers = {{"sessions", sessions.size()}}});
  }

 private:
  Sessions Receive(client::Call& call, uint64_t expected) const {
    Progress progress("exporting", Progress::Unit::kSessions);
    api::ExportSessionsRequest request;
    request.set_model(model_);
    call.Write(request);
    Sessions sessions;
    uint64_t seen = 0;
    for (api::ExportSessionsResponse piece; call.Read(piece);) {
      progress.Show(seen += piece.sessions_size(), expected);
      for (api::SavedSession& session : *piece.mutable_sessions()) {
        if (version_ == 0 || session.version() == version_)
          sessions.push_back(std::move(session));
      }
    }
    return sessions;
  }

  absl::StatusOr<std::string> Encode(const Connection& server,
                                     const Sessions& sessions) const {
    if (format_ == "reflexd") return saved::WriteSessionFile(sessions);
    std::set<uint64_t> versions;
    std::set<std::string> digests;
    for (const api::SavedSession& session : sessions) {
      versions.insert(session.version());
      digests.insert(session.weights_digest());
    }
    if (digests.size() > 1) {
      return Invalid(
          "the sessions are on versions %s, whose weights differ, and an "
          "RLtools state is for one model; choose one with --model-version, or "
          "use --format reflexd",
          absl::StrJoin(versions, ", "));
    }
    ASSIGN_OR_RETURN(
        const api::ModelInfo model,
        server.GetModel(model_,
                        versions.empty() ? version_ : *versions.begin()));
    ASSIGN_OR_RETURN(const saved::RltoolsState state,
                     saved::ToRltools(sessions, model));
    return saved::WriteRltoolsState(state);
  }

  std::string model_;
  OutputFile output_;
  std::string format_ = "reflexd";
  uint64_t version_ = 0;
};

class ImportCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    arguments.Path(
        "FILE", "What `export` wrote, or an RLtools state; - is standard input",
        path_);
    arguments.Text("--sessions", "A,B,C",
                   "An id for each row of an RLtools state", ids_);
    arguments.Text("--prefix", "TEXT", "Name those rows TEXT0, TEXT1 and so on",
                   prefix_);
    arguments.Text("--owner", "NAME",
                   "The name of the bearer token that will step them", owner_);
    arguments.Value(
        "--model-version", "N",
        "The version to put the sessions on (default: one with their weights)",
        Count::kOptional, NumberInto(version_));
  }

  absl::Status Check() const override {
    if (ids_.empty() || prefix_.empty()) return absl::OkStatus();
    return Invalid("give --sessions or --prefix, not both");
  }

  absl::Status Run(const Settings& settings) override {
    // Before connecting: reading HDF5 forks, and gRPC starts threads.
    RETURN_IF_ERROR(Load());
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    if (rltools_) {
      ASSIGN_OR_RETURN(const api::ModelInfo model,
                       FindVersion(server, rltools_->weights_digest));
      ASSIGN_OR_RETURN(sessions_, Within(Quote(path_),
                                         saved::FromRltools(*rltools_, model)));
      if (const size_t unused = rltools_->steps.size() - sessions_.size()) {
        PrintNotice(absl::StrCat(
            "Left out the rows that have run no step: ", unused, "."));
      }
    } else if (version_ != 0) {
      RETURN_IF_ERROR(PutOnVersion(server));
    }
    if (!owner_.empty()) {
      for (api::SavedSession& session : sessions_) session.set_owner(owner_);
    }
    api::ImportSessionsResponse response;
    RETURN_IF_ERROR(
        (server.Stream<api::ImportSessionsRequest, api::ImportSessionsResponse>(
            Resend::kYes, [&](client::Call& call) {
              Send(call, response);
              return absl::OkStatus();
            })));
    std::string text = absl::StrFormat("imported %d of %d", response.imported(),
                                       sessions_.size());
    if (response.skipped() > 0) {
      absl::StrAppend(
          &text, "; the rest are already open, at that step or a later one");
    }
    PrintReply(settings.json, response, text);
    return absl::OkStatus();
  }

 private:
  absl::Status Load() {
    ASSIGN_OR_RETURN(
        const std::string bytes,
        ReadFile(path_ == "-" ? "/dev/stdin" : path_, saved::kMaxFileBytes));
    return Within(Quote(path_), Parse(bytes));
  }

  absl::Status Parse(absl::string_view bytes) {
    if (saved::IsHdf5(bytes)) {
      ASSIGN_OR_RETURN(rltools_, saved::ReadRltoolsState(bytes));
      return NameRows(rltools_->steps.size(), rltools_->sessions);
    }
    ASSIGN_OR_RETURN(sessions_, saved::ReadSessionFile(bytes));
    if (ids_.empty() && prefix_.empty()) return absl::OkStatus();
    return Invalid(
        "it names its sessions; --sessions and --prefix are for an RLtools "
        "state");
  }

  absl::Status NameRows(size_t rows, std::vector<std::string>& ids) const {
    if (!ids_.empty()) ids = absl::StrSplit(ids_, ',');
    if (!prefix_.empty()) {
      ids.resize(rows);
      for (size_t row = 0; row < rows; ++row)
        ids[row] = absl::StrCat(prefix_, row);
    }
    if (ids.size() == rows) return absl::OkStatus();
    return Invalid(
        "it has %d rows but there are %d session ids; name the rows with "
        "--sessions a,b,c or --prefix robot-",
        rows, ids.size());
  }

  // The version asked for, or else the active or newest one with `digest`.
  absl::StatusOr<api::ModelInfo> FindVersion(const Connection& server,
                                             const std::string& digest) const {
    ASSIGN_OR_RETURN(const api::ModelInfo model,
                     server.GetModel(model_, version_));
    if (digest.empty() || digest == model.weights_digest()) return model;
    if (version_ != 0) return OtherWeights();
    for (int i = model.versions_size() - 1; i >= 0; --i) {
      if (model.versions(i).revoked()) continue;
      ASSIGN_OR_RETURN(api::ModelInfo other,
                       server.GetModel(model_, model.versions(i).version()));
      if (other.weights_digest() == digest) return other;
    }
    return Invalid(
        "no usable version of %s has the weights that %s was saved with; "
        "upload that checkpoint first",
        Quote(model_), Quote(path_));
  }

  // The server alone would fall back on another version that has the weights.
  absl::Status PutOnVersion(const Connection& server) {
    ASSIGN_OR_RETURN(const api::ModelInfo model,
                     server.GetModel(model_, version_));
    for (api::SavedSession& session : sessions_) {
      if (session.weights_digest() != model.weights_digest())
        return OtherWeights();
      session.set_version(version_);
    }
    return absl::OkStatus();
  }

  absl::Status OtherWeights() const {
    return Invalid(
        "%s was saved with other weights than version %d has; leave out "
        "--model-version",
        Quote(path_), version_);
  }

  void Send(client::Call& call, api::ImportSessionsResponse& response) const {
    Progress progress("importing", Progress::Unit::kSessions);
    api::ImportSessionsRequest request;
    request.set_model(model_);
    size_t next = 0;
    do {
      for (size_t bytes = 0; next < sessions_.size() && bytes < kMessageBytes;
           ++next) {
        bytes += sessions_[next].ByteSizeLong();
        *request.add_sessions() = sessions_[next];
      }
      if (!call.Write(request)) break;
      request.Clear();
      progress.Show(next, sessions_.size());
    } while (next < sessions_.size());
    while (call.Read(response)) {
    }
  }

  std::string model_;
  std::string path_;
  std::string ids_;
  std::string prefix_;
  std::string owner_;
  uint64_t version_ = 0;
  std::optional<saved::RltoolsState> rltools_;
  Sessions sessions_;
};

}  // namespace

std::unique_ptr<Command> NewExportCommand() {
  return std::make_unique<ExportCommand>();
}

std::unique_ptr<Command> NewImportCommand() {
  return std::make_unique<ImportCommand>();
}

}  // namespace reflexd::cli
