// `activate`, `canary`, `revoke` and `delete`.

#include <optional>

#include "absl/strings/match.h"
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

class CanaryCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Version(Count::kOptional, version_);
    arguments.Value(
        "--share", "SHARE", "Of new sessions: 0.1, or 10%", Count::kOptional,
        [this](const std::string& text) { return ParseShare(text); });
    arguments.Flag("--off", "End the canary", off_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Check() const override {
    if (off_ ? !share_ : share_ && version_ != 0) return absl::OkStatus();
    return Invalid("give either VERSION and --share, or --off");
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    request_.set_share(share_.value_or(0));
    ASSIGN_OR_RETURN(const auto response,
                     MakeChange<api::SetCanaryResponse>(settings, request_));
    const std::string model = Quote(request_.model());
    PrintReply(
        settings.json, response,
        request_.share() == 0
            ? model + " has no canary"
            : absl::StrFormat("version %d of %s takes %g%% of new sessions",
                              version_, model, request_.share() * 100));
    return absl::OkStatus();
  }

 private:
  absl::Status ParseShare(const std::string& text) {
    const bool percent = absl::EndsWith(text, "%");
    const double whole = percent ? 100 : 1;
    double number = 0;
    if (!ParseFinite(text.substr(0, text.size() - percent), number).ok() ||
        number < 0 || number > whole) {
      return Invalid("%s is not a share from 0 to 1, or from 0%% to 100%%",
                     Quote(text));
    }
    share_ = number / whole;
    return absl::OkStatus();
  }

  api::SetCanaryRequest request_;
  uint64_t version_ = 0;
  std::optional<double> share_;
  bool off_ = false;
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

std::unique_ptr<Command> NewCanaryCommand() {
  return std::make_unique<CanaryCommand>();
}

std::unique_ptr<Command> NewRevokeCommand() {
  return std::make_unique<RevokeCommand>();
}

std::unique_ptr<Command> NewDeleteCommand() {
  return std::make_unique<DeleteCommand>();
}

}  // namespace reflexd::cli
