// `canary`, `shadow` and `compare`.

#include <google/protobuf/util/time_util.h>

#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/cli/connection.h"
#include "client/cli/output.h"
#include "client/cli/rollout_view.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Count = Arguments::Count;

class CanaryCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Version(Count::kOptional, version_);
    arguments.Value(
        "--share", "SHARE", "Of new sessions: 0.1, or 10%", Count::kOptional,
        [this](const std::string& text) { return ParseShare(text); });
    arguments.Value(
        "--sessions", "ID,ID", "Sessions that get it, whatever the share",
        Count::kAny,
        [this](const std::string& text) { return ParseSessions(text); });
    arguments.Switch(
        "--end-if-worse",
        "End it once `compare` would name the active version as better",
        [this](bool on) { request_.mutable_rules()->set_end_if_worse(on); });
    arguments.Value("--max-violations", "N",
                    "End it once more than N of its steps have broken a guard",
                    Count::kOptional, [this](const std::string& text) {
                      uint64_t count = 0;
                      RETURN_IF_ERROR(ParseUnsigned(text, count));
                      request_.mutable_rules()->set_max_violations(count);
                      return absl::OkStatus();
                    });
    arguments.Flag("--off", "End the canary", off_);
    arguments.Switch("--now",
                     "With --off: also move its recurrent sessions, each as a "
                     "new episode",
                     [this](bool on) { request_.set_now(on); });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Check() const override {
    const bool chooses = share_ || !request_.sessions().empty();
    if (off_ ? !chooses : chooses && version_ != 0) return absl::OkStatus();
    return Invalid("give either VERSION with --share or --sessions, or --off");
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    request_.set_share(share_.value_or(0));
    ASSIGN_OR_RETURN(const auto response,
                     MakeChange<api::SetCanaryResponse>(settings, request_));
    const std::string model = Quote(request_.model());
    PrintReply(settings.json, response,
               request_.share() == 0 && request_.sessions().empty()
                   ? model + " has no canary"
                   : absl::StrFormat(
                         "version %d of %s takes %s", version_, model,
                         CanaryTermsText(request_.share(), request_.sessions(),
                                         request_.rules())));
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

  absl::Status ParseSessions(const std::string& text) {
    RETURN_IF_ERROR(CheckUtf8(text));
    for (const absl::string_view id : absl::StrSplit(text, ',')) {
      if (id.empty()) return Invalid("%s has an empty id", Quote(text));
      request_.add_sessions(std::string(id));
    }
    return absl::OkStatus();
  }

  api::SetCanaryRequest request_;
  uint64_t version_ = 0;
  std::optional<double> share_;
  bool off_ = false;
};

class ShadowCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Version(Count::kOptional, version_);
    arguments.Flag("--off", "End the shadow", off_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Check() const override {
    if (!off_ || version_ == 0) return absl::OkStatus();
    return Invalid("give VERSION or --off, or neither to see the report");
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    const std::string model = Quote(request_.model());
    if (!off_ && version_ == 0) return Report(server, settings.json);
    request_.set_version(version_);
    ASSIGN_OR_RETURN(const auto response,
                     server.Change<api::SetShadowResponse>(request_));
    PrintReply(settings.json, response,
               off_ ? model + " has no shadow"
                    : absl::StrFormat("version %d of %s runs as a shadow",
                                      version_, model));
    return absl::OkStatus();
  }

 private:
  absl::Status Report(const Connection& server, bool json) const {
    api::GetShadowRequest request;
    request.set_model(request_.model());
    ASSIGN_OR_RETURN(const auto report, server.Change<api::ShadowReport>(
                                            request, Connection::Resend::kNo));
    json ? PrintJson(ToPlainJson(report)) : PrintShadow(report);
    return absl::OkStatus();
  }

  api::SetShadowRequest request_;
  uint64_t version_ = 0;
  bool off_ = false;
};

class CompareCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Value("VERSIONS", "",
                    "Two (default: the active version and the canary)",
                    Count::kAny, [this](const std::string& text) {
                      uint64_t version = 0;
                      RETURN_IF_ERROR(ParseVersion(text, version));
                      request_.add_versions(version);
                      return absl::OkStatus();
                    });
    arguments.Duration("--last", "Count only this much time; 0s counts all",
                       window_);
  }

  absl::Status Check() const override {
    if (request_.versions_size() == 0 || request_.versions_size() == 2)
      return absl::OkStatus();
    return Invalid(
        "give two versions, or none for the active one and the canary");
  }

  absl::Status Run(const Settings& settings) override {
    if (window_.count() != 0) {
      *request_.mutable_window() =
          google::protobuf::util::TimeUtil::NanosecondsToDuration(
              window_.count());
    }
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    // It waits for the other replicas, as a change does.
    ASSIGN_OR_RETURN(const auto comparison,
                     server.Change<api::CompareVersionsResponse>(
                         request_, Connection::Resend::kNo));
    settings.json ? PrintJson(ToPlainJson(comparison))
                  : PrintComparison(comparison);
    return absl::OkStatus();
  }

 private:
  api::CompareVersionsRequest request_;
  std::chrono::nanoseconds window_{};
};

}  // namespace

std::unique_ptr<Command> NewCanaryCommand() {
  return std::make_unique<CanaryCommand>();
}

std::unique_ptr<Command> NewShadowCommand() {
  return std::make_unique<ShadowCommand>();
}

std::unique_ptr<Command> NewCompareCommand() {
  return std::make_unique<CompareCommand>();
}

}  // namespace reflexd::cli
