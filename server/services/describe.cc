#include "server/services/describe.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/metadata.h"
#include "core/graph/sources.h"
#include "core/layers/standardize.h"
#include "server/lifecycle/saved_sessions.h"
#include "server/services/convert.h"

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

api::PortInfo& AddPort(const std::string& name, const Shape& shape,
                       Repeated<api::PortInfo>& ports,
                       ElementType type = ElementType::kFloat32) {
  api::PortInfo& port = *ports.Add();
  port.set_name(name);
  port.mutable_shape()->Assign(shape.begin(), shape.end());
  api::DataType dtype = {};
  std::ignore = api::DataType_Parse(
      "DATA_TYPE_" +
          absl::AsciiStrToUpper(ElementTypeName(ApiElementType(type))),
      &dtype);
  port.set_dtype(dtype);
  return port;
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

void WriteSummary(const ModelState& state, const KeptVersion& kept,
                  api::ModelInfo& info) {
  const Version& version = *kept.loaded;
  info.set_name(state.name);
  info.set_active_version(state.record.active_version());
  for (const auto& [number, other] : state.versions) {
    info.set_sessions(info.sessions() + other->loaded->sessions());
  }
  *info.mutable_settings() = state.record.settings();
  info.set_canary_version(state.record.canary_version());
  info.set_canary_share(state.record.canary_share());
  *info.mutable_canary_sessions() = state.record.canary_sessions();
  if (state.record.has_canary_rules())
    *info.mutable_canary_rules() = state.record.canary_rules();
  if (state.record.has_ended_canary())
    *info.mutable_ended_canary() = state.record.ended_canary();
  info.set_shadow_version(state.record.shadow_version());
  info.set_version(version.number());
  info.set_format(kept.record.format());
  info.set_weights_digest(version.digest());
  const Graph& graph = version.graph();
  WritePorts(version, *info.mutable_inputs(), *info.mutable_outputs());
  info.set_control_period(version.interface().control_period);
  info.set_chunk(version.interface().chunk);
  info.set_observation_history(version.interface().observation_history);
  for (const State& carried : graph.states()) {
    const Value& value = graph.values()[carried.current];
    AddPort(value.name, value.shape, *info.mutable_states());
  }
  info.set_parameter_count(graph.ParameterCount());
  *info.mutable_notices() = kept.record.notices();
  if (kept.record.has_provenance())
    *info.mutable_provenance() = kept.record.provenance();
  WritePlacement(version.placement(), *info.mutable_placement());
  info.mutable_noise()->set_always_draws(version.plan().draws);
  const absl::StatusOr<bool>& explores = version.has_noise();
  info.mutable_noise()->set_explores(explores.value_or(false));
  info.mutable_noise()->set_notice(std::string(explores.status().message()));
}

void WriteDetails(const Graph& graph, api::ModelInfo& info) {
  const auto metadata = ShownMetadata(graph);
  info.mutable_metadata()->insert(metadata.begin(), metadata.end());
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
    if (node.layer->type() == Standardize::kType) {
      for (const std::string& port : SourcePorts(graph, node))
        layer.add_source_ports(port);
    }
  }
}

void WriteVersions(const ModelState& state, api::ModelInfo& info) {
  for (const auto& [number, kept] : state.versions) {
    api::VersionInfo& version = *info.add_versions();
    version.set_version(number);
    *version.mutable_created() = kept->record.created();
    version.set_sha256(kept->record.uploaded_sha256());
    version.set_sessions(kept->loaded->sessions());
    version.set_revoked(kept->record.revoked());
    version.set_revision(kept->record.revision());
    version.set_frozen(kept->record.frozen());
  }
}

}  // namespace

void WritePorts(const Version& version, Repeated<api::PortInfo>& inputs,
                Repeated<api::PortInfo>& outputs) {
  const Graph& graph = version.graph();
  const auto add = [&](const Port& port, const ElementNames& names,
                       Repeated<api::PortInfo>& ports) -> api::PortInfo& {
    api::PortInfo& added =
        AddPort(port.name, graph.shape(port.value), ports, port.type);
    added.mutable_element_names()->Add(names.begin(), names.end());
    return added;
  };
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    const PlannedPort& planned = version.plan().inputs[i];
    api::PortInfo& added =
        add(graph.inputs()[i], version.interface().inputs[i], inputs);
    if (!planned.whole) continue;
    added.mutable_whole_numbers()->set_lowest(
        static_cast<int64_t>(planned.lowest));
    added.mutable_whole_numbers()->set_highest(
        static_cast<int64_t>(planned.highest));
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i)
    add(graph.outputs()[i], version.interface().outputs[i], outputs);
  outputs[0].set_is_action(FirstOutputIsAction(graph));
}

absl::Status GetModel(Catalog& catalog, const api::GetModelRequest& request,
                      api::GetModelResponse& response) {
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  WriteSummary(*state, *kept, *response.mutable_model());
  WriteDetails(kept->revision->graph, *response.mutable_model());
  WriteVersions(*state, *response.mutable_model());
  return absl::OkStatus();
}

absl::Status ListModels(Catalog& catalog,
                        const api::ListModelsRequest& /*request*/,
                        api::ListModelsResponse& response) {
  for (const auto& state : catalog.List()) {
    ASSIGN_OR_RETURN(const KeptVersion* active, state->Find(0));
    WriteSummary(*state, *active, *response.add_models());
  }
  return absl::OkStatus();
}

absl::Status ListSessions(const Dispatcher& dispatcher,
                          const api::ListSessionsRequest& request,
                          api::ListSessionsResponse& response) {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher.Find(request.model()));
  uint32_t start = 0;
  if (!request.page_token().empty() &&
      !absl::SimpleAtoi(request.page_token(), &start)) {
    return Invalid("%s is not a page token; use the last 'next_page_token'",
                   Quote(request.page_token()));
  }
  const uint32_t size = request.page_size() == 0
                            ? kDefaultPageSize
                            : std::min(request.page_size(), kMaxPageSize);
  ASSIGN_OR_RETURN(const SessionPage page,
                   stepper->sessions().List(start, size, /*with_state=*/false));
  for (const SessionImage& session : page.sessions) {
    api::SessionInfo& info = *response.add_sessions();
    info.set_session(session.id);
    info.set_owner(session.owner);
    info.set_version(session.version->number());
    info.set_step(session.last.number);
    WriteDuration(session.idle, *info.mutable_idle());
  }
  if (page.next) response.set_next_page_token(absl::StrCat(*page.next));
  return absl::OkStatus();
}

}  // namespace reflexd
