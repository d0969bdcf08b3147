// `activate`, `revoke` and `delete`.

#include "client/cli/connection.h"
#include "client/cli/output.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Count = Arguments::Count;

class ActivateCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Version(Count::kRequired, version_);
    arguments.Switch(
        "--allow-port-change",
        "Even if its inputs or outputs differ from the active one's",
        [this](bool on) { request_.set_allow_port_change(on); });
    arguments.Switch("--now",
                     "Also move recurrent sessions, each as a new episode",
                     [this](bool on) { request_.set_now(on); });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<api::ActivateVersionResponse>(settings, request_));
    PrintReply(
        settings.json, response,
        absl::StrFormat("version %d of %s is active (before: %d)", version_,
                        Quote(request_.model()), response.previous_version()));
    return absl::OkStatus();
  }

 private:
  api::ActivateVersionRequest request_;
  uint64_t version_ = 0;
};

class RevokeCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Version(Count::kRequired, version_);
    arguments.Switch("--undo", "Let the version run again",
                     [this](bool on) { request_.set_undo(on); });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<api::RevokeVersionResponse>(settings, request_));
    PrintReply(
        settings.json, response,
        absl::StrFormat("%s version %d of %s (sessions on it: %d)",
                        request_.undo() ? "reinstated" : "revoked", version_,
                        Quote(request_.model()), response.sessions()));
    return absl::OkStatus();
  }

 private:
  api::RevokeVersionRequest request_;
  uint64_t version_ = 0;
};

class DeleteCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Switch("--force", "Even if it has open sessions",
                     [this](bool on) { request_.set_force(on); });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const auto response,
                     MakeChange<api::DeleteModelResponse>(settings, request_));
    PrintReply(settings.json, response, "deleted " + Quote(request_.model()));
    return absl::OkStatus();
  }

 private:
  api::DeleteModelRequest request_;
};

}  // namespace

std::unique_ptr<Command> NewActivateCommand() {
  return std::make_unique<ActivateCommand>();
}

std::unique_ptr<Command> NewRevokeCommand() {
  return std::make_unique<RevokeCommand>();
}

std::unique_ptr<Command> NewDeleteCommand() {
  return std::make_unique<DeleteCommand>();
}

}  // namespace reflexd::cli
