#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "reflex/v1/models.pb.h"
#include "server/rpc/convert.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"
#include "server/sessions/dispatcher.h"

namespace reflexd {
namespace {

constexpr uint32_t kDefaultPageSize = 100;
constexpr uint32_t kMaxPageSize = 10'000;

struct OptionText {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(double value) const {
    return absl::StrFormat("%.9g", value);
  }
  std::string operator()(const std::string& value) const { return value; }
  std::string operator()(const std::vector<double>& values) const {
    return absl::StrCat("[", values.size(), " values]");
  }
};

void AddPort(const std::string& name, const Shape& shape,
             Repeated<api::PortInfo>& ports) {
  api::PortInfo& port = *ports.Add();
  port.set_name(name);
  port.mutable_shape()->Assign(shape.begin(), shape.end());
}

void WritePlacement(const Placement& placement, api::Placement& message) {
  message.set_device(std::string(DeviceChoiceName(placement.device)));
  message.set_description(placement.backend->description());
  message.set_reason(Printable(placement.reason));
  message.set_memory_bytes(placement.executable->bytes());
  message.set_precision(std::string(PrecisionName(placement.precision)));
  if (placement.measured_error) {
    message.set_measured_error(*placement.measured_error);
  }
}

void WriteSummary(const Stepper& stepper, const Lineup& lineup,
                  const Version& version, api::ModelInfo& info) {
  info.set_name(lineup.name);
  info.set_active_version(lineup.active->number());
  info.set_sessions(stepper.open_sessions());
  info.mutable_settings()->set_require_steps(lineup.require_steps);
  info.set_version(version.number());
  info.set_format(version.provenance().format);
  info.set_weights_digest(version.digest());
  const Graph& graph = version.graph();
  for (const Port& port : graph.inputs()) {
    AddPort(port.name, graph.shape(port.value), *info.mutable_inputs());
  }
  for (const Port& port : graph.outputs()) {
    AddPort(port.name, graph.shape(port.value), *info.mutable_outputs());
  }
  for (const State& state : graph.states()) {
    const Value& value = graph.values()[state.current];
    AddPort(value.name, value.shape, *info.mutable_states());
  }
  info.set_parameter_count(graph.ParameterCount());
  for (const std::string& notice : version.provenance().notices) {
    info.add_notices(Printable(notice));
  }
  WritePlacement(version.placement(), *info.mutable_placement());
}

void WriteDetails(const Graph& graph, api::ModelInfo& info) {
  info.mutable_metadata()->insert(graph.metadata().begin(),
                                  graph.metadata().end());
  for (const Node& node : graph.nodes()) {
    api::LayerInfo& layer = *info.add_layers();
    layer.set_name(node.name);
    layer.set_type(std::string(node.layer->type()));
    for (const auto& [name, value] : node.layer->options()) {
      (*layer.mutable_options())[name] = std::visit(OptionText(), value);
    }
    const Shape& shape = graph.shape(node.outputs[0]);
    layer.mutable_output_shape()->Assign(shape.begin(), shape.end());
    layer.set_parameter_count(node.ParameterCount());
  }
}

absl::Status GetModel(Dispatcher& dispatcher,
                      const api::GetModelRequest& request,
                      api::GetModelResponse& response) {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
  const auto lineup = stepper->model().lineup();
  ASSIGN_OR_RETURN(const VersionPtr version, lineup->Find(request.version()));
  WriteSummary(*stepper, *lineup, *version, *response.mutable_model());
  WriteDetails(version->graph(), *response.mutable_model());
  return absl::OkStatus();
}

absl::Status ListModels(Dispatcher& dispatcher,
                        const api::ListModelsRequest& /*request*/,
                        api::ListModelsResponse& response) {
  for (const auto& stepper : dispatcher.List()) {
    const auto lineup = stepper->model().lineup();
    WriteSummary(*stepper, *lineup, *lineup->active, *response.add_models());
  }
  return absl::OkStatus();
}

absl::Status ListSessions(Dispatcher& dispatcher,
                          const api::ListSessionsRequest& request,
                          api::ListSessionsResponse& response) {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
  uint32_t start = 0;
  if (!request.page_token().empty() &&
      !absl::SimpleAtoi(request.page_token(), &start)) {
    return Invalid("%s is not a page token; use the last 'next_page_token'",
                   Quote(request.page_token()));
  }
  const SessionPage page =
      stepper->List(start, request.page_size() == 0
                               ? kDefaultPageSize
                               : std::min(request.page_size(), kMaxPageSize));
  for (const SessionSummary& session : page.sessions) {
    api::SessionInfo& info = *response.add_sessions();
    info.set_session(session.id);
    info.set_version(session.version);
    info.set_step(session.step);
    WriteDuration(session.idle, *info.mutable_idle());
  }
  if (page.next) response.set_next_page_token(absl::StrCat(*page.next));
  return absl::OkStatus();
}

}  // namespace

void AddModelsService(Router& router, Dispatcher& dispatcher) {
  router.AddFunction("reflex.v1.Models.GetModel", GetModel, dispatcher);
  router.AddFunction("reflex.v1.Models.ListModels", ListModels, dispatcher);
  router.AddFunction("reflex.v1.Models.ListSessions", ListSessions, dispatcher);
}

}  // namespace reflexd
