// `models` and `describe`.

#include "absl/strings/str_cat.h"
#include "client/cli/connection.h"
#include "client/cli/model_info.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

using reflex::v1::ModelInfo;

class ModelsCommand : public Command {
 public:
  void Declare(Arguments& /*arguments*/) override {}

  absl::Status Run(const Settings& settings) override {
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto response,
                     server.Call(&reflex::v1::Models::Stub::ListModels,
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
        {"Step numbers", model.settings().require_steps() ? "required" : "optional"},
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
    return facts;
  }

  std::string model_;
  uint64_t version_ = 0;
};

}  // namespace

std::unique_ptr<Command> NewModelsCommand() {
  return std::make_unique<ModelsCommand>();
}

std::unique_ptr<Command> NewDescribeCommand() {
  return std::make_unique<DescribeCommand>();
}

}  // namespace reflexd::cli
