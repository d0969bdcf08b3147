// `models`, `describe`, `versions` and `set`.

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "client/cli/connection.h"
#include "client/cli/model_info.h"
#include "client/cli/rollout_view.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "proto/text/model_settings.h"

namespace reflexd::cli {
namespace {

using reflex::v1::ModelInfo;

class ModelsCommand : public Command {
 public:
  void Declare(Arguments& /*arguments*/) override {}

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto response,
                     server.Call<reflex::v1::ListModelsResponse>(
                         reflex::v1::ListModelsRequest()));
    if (settings.json) {
      PrintJson(response);
      return absl::OkStatus();
    }
    Table table = {{"NAME", "VERSION", "INPUTS", "OUTPUTS", "PARAMETERS",
                    "SESSIONS", "DEVICE"}};
    for (const ModelInfo& model : response.models()) {
      table.push_back({model.name(), absl::StrCat(model.active_version()),
                       PortsText(model.inputs()), PortsText(model.outputs()),
                       absl::StrCat(model.parameter_count()),
                       absl::StrCat(model.sessions()),
                       model.placement().device()});
    }
    PrintTable(table);
    return absl::OkStatus();
  }
};

class DescribeCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(model_);
    arguments.ModelVersion(version_);
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const ModelInfo model, server.GetModel(model_, version_));
    if (settings.json) {
      PrintJson(model);
    } else {
      PrintModel(ServerFacts(model), model);
    }
    return absl::OkStatus();
  }

 private:
  static Table ServerFacts(const ModelInfo& model) {
    const reflex::v1::Placement& placement = model.placement();
    const bool active = model.version() == model.active_version();
    Table facts = {
        {"Model", model.name()},
        {"Version", absl::StrCat(model.version(), active ? " (active)" : "")},
        {"Sessions", absl::StrCat(model.sessions())},
        {"Canary", CanaryText(model)},
        {"Settings", SettingsText(model.settings())},
        {"Device",
         absl::StrCat(
             placement.description(), ", ", placement.precision(), ", ",
             FormatBytes(static_cast<int64_t>(placement.memory_bytes())))},
    };
    if (!placement.reason().empty()) facts.push_back({"", placement.reason()});
    if (placement.has_measured_error()) {
      facts.push_back(
          {"", absl::StrCat("differs from the reference by at most ",
                            placement.measured_error())});
    }
    if (model.shadow_version() != 0)
      facts.push_back(
          {"Shadow", absl::StrCat("version ", model.shadow_version())});
    return facts;
  }

  std::string model_;
  uint64_t version_ = 0;
};

class VersionsCommand : public Command {
 public:
  void Declare(Arguments& arguments) override { arguments.ModelName(model_); }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const ModelInfo model, server.GetModel(model_));
    if (settings.json) {
      PrintJsonFields(
          model, {"name", "active_version", "canary_version", "canary_share",
                  "canary_sessions", "shadow_version", "versions"});
      return absl::OkStatus();
    }
    Table table = {
        {"VERSION", "STATE", "SESSIONS", "REVISION", "CREATED", "SHA-256"}};
    for (const reflex::v1::VersionInfo& version : model.versions()) {
      table.push_back(
          {absl::StrCat(version.version()), VersionStateText(model, version),
           absl::StrCat(version.sessions()),
           absl::StrCat(version.revision(),
                        version.frozen() ? " (frozen)" : ""),
           absl::FormatTime("%Y-%m-%dT%H:%M:%SZ",
                            absl::FromUnixSeconds(version.created().seconds()),
                            absl::UTCTimeZone()),
           version.sha256().substr(0, 12)});
    }
    PrintTable(table);
    return absl::OkStatus();
  }

 private:
  std::string model_;
};

class SetCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Value(
        "SETTING", "", "KEY=VALUE, for these keys: " + SettingKeys(),
        Arguments::Count::kAtLeastOne, [this](const std::string& text) {
          return ParseSetting(text, *request_.mutable_settings());
        });
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<reflex::v1::UpdateModelResponse>(settings, request_));
    PrintReply(settings.json, response, SettingsText(response.settings()));
    return absl::OkStatus();
  }

 private:
  reflex::v1::UpdateModelRequest request_;
};

}  // namespace

std::unique_ptr<Command> NewVersionsCommand() {
  return std::make_unique<VersionsCommand>();
}

std::unique_ptr<Command> NewSetCommand() {
  return std::make_unique<SetCommand>();
}

std::unique_ptr<Command> NewModelsCommand() {
  return std::make_unique<ModelsCommand>();
}

std::unique_ptr<Command> NewDescribeCommand() {
  return std::make_unique<DescribeCommand>();
}

}  // namespace reflexd::cli
