#include "client/cli/model_info.h"

#include <map>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/formats/digest.h"
#include "core/formats/interface.h"
#include "core/graph/metadata.h"
#include "core/graph/sources.h"
#include "core/layers/standardize.h"

namespace reflexd::cli {
namespace {

using reflex::v1::ModelInfo;

constexpr size_t kMaxMetadataShown = 200;

// A proto string must be UTF-8, and a file's text need not be.
std::string AsUtf8(const std::string& text) {
  return IsUtf8(text) ? text : Printable(text);
}

struct OptionText {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(double value) const {
    return absl::StrFormat("%.9g", value);
  }
  std::string operator()(const std::string& value) const {
    return AsUtf8(value);
  }
  std::string operator()(const std::vector<double>& values) const {
    return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
  }
};

void SetPort(const std::string& name, const Shape& shape,
             reflex::v1::PortInfo& port,
             ElementType type = ElementType::kFloat32) {
  port.set_name(AsUtf8(name));
  reflex::v1::DataType dtype = {};
  std::ignore = reflex::v1::DataType_Parse(
      "DATA_TYPE_" +
          absl::AsciiStrToUpper(ElementTypeName(ApiElementType(type))),
      &dtype);
  port.set_dtype(dtype);
  port.mutable_shape()->Add(shape.begin(), shape.end());
}

void SetElementNames(
    const std::vector<ElementNames>& names,
    google::protobuf::RepeatedPtrField<reflex::v1::PortInfo>& ports) {
  for (int i = 0; i < ports.size(); ++i)
    ports[i].mutable_element_names()->Add(names[i].begin(), names[i].end());
}

void SetLayer(const Graph& graph, const Node& node,
              reflex::v1::LayerInfo& layer) {
  layer.set_name(AsUtf8(node.name));
  layer.set_type(std::string(node.layer->type()));
  for (const auto& [name, value] : node.layer->options()) {
    (*layer.mutable_options())[name] = std::visit(OptionText(), value);
  }
  const Shape& shape = graph.shape(node.outputs.front());
  layer.mutable_output_shape()->Add(shape.begin(), shape.end());
  layer.set_parameter_count(node.ParameterCount());
  if (node.layer->type() == Standardize::kType) {
    for (const std::string& port : SourcePorts(graph, node))
      layer.add_source_ports(port);
  }
}

std::map<std::string, std::string> Sorted(
    const google::protobuf::Map<std::string, std::string>& map) {
  return {map.begin(), map.end()};
}

// The start of the first line.
std::string Shortened(const std::string& text) {
  size_t end = std::min(text.find('\n'), kMaxMetadataShown);
  if (text.size() <= end) return text;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;
  return absl::StrFormat("%s... (%s in all; see --json)", text.substr(0, end),
                         FormatBytes(static_cast<int64_t>(text.size())));
}

void PrintSection(absl::string_view title, const Table& table) {
  if (table.empty()) return;
  absl::PrintF("\n%s\n", title);
  PrintTable(table, "  ");
}

std::string NoiseText(const reflex::v1::NoiseInfo& noise) {
  if (noise.always_draws()) {
    return noise.explores()
               ? "every step draws, and an exploring one draws more"
               : "every step draws";
  }
  if (noise.explores()) return "an exploring step samples its action";
  return noise.notice().empty() ? "" : "it cannot explore: " + noise.notice();
}

}  // namespace

ModelInfo DescribeCheckpoint(const Checkpoint& checkpoint) {
  const Graph& graph = checkpoint.graph;
  ModelInfo model;
  model.set_format(std::string(FormatName(checkpoint.format)));
  model.set_weights_digest(WeightsDigest(graph));
  model.set_parameter_count(graph.ParameterCount());
  for (const Port& port : graph.inputs()) {
    SetPort(port.name, graph.shape(port.value), *model.add_inputs(), port.type);
  }
  for (const Port& port : graph.outputs()) {
    SetPort(port.name, graph.shape(port.value), *model.add_outputs(),
            port.type);
  }
  model.mutable_outputs(0)->set_is_action(FirstOutputIsAction(graph));
  // The import has checked it.
  const Interface interface = *Interface::Of(graph);
  SetElementNames(interface.inputs, *model.mutable_inputs());
  SetElementNames(interface.outputs, *model.mutable_outputs());
  model.set_control_period(interface.control_period);
  model.set_chunk(interface.chunk);
  model.set_observation_history(interface.observation_history);
  for (const State& state : graph.states()) {
    const Value& value = graph.values()[state.current];
    SetPort(value.name, value.shape, *model.add_states());
  }
  for (const Node& node : graph.nodes()) {
    SetLayer(graph, node, *model.add_layers());
  }
  for (const auto& [key, value] : ShownMetadata(graph)) {
    (*model.mutable_metadata())[AsUtf8(key)] = AsUtf8(value);
  }
  for (const std::string& notice : checkpoint.notices) {
    model.add_notices(AsUtf8(notice));
  }
  return model;
}

std::string PortsText(
    const google::protobuf::RepeatedPtrField<reflex::v1::PortInfo>& ports) {
  if (ports.empty()) return "none";
  return absl::StrJoin(ports, ", ", [](std::string* out, const auto& port) {
    absl::StrAppend(out, port.name(), " ", ShapeText(port.shape()));
    if (port.dtype() > reflex::v1::DATA_TYPE_FLOAT32) {
      const std::string name =
          absl::AsciiStrToLower(DataType_Name(port.dtype()));
      absl::StrAppend(out, " ", absl::StripPrefix(name, "data_type_"));
    }
    if (port.is_action()) absl::StrAppend(out, " (the action)");
    if (port.has_whole_numbers()) {
      absl::StrAppend(out, " from ", port.whole_numbers().lowest(), " to ",
                      port.whole_numbers().highest());
    }
  });
}

void PrintModel(Table facts, const ModelInfo& model) {
  facts.push_back({"Format", model.format()});
  if (model.has_provenance()) {
    const reflex::v1::Provenance& trained = model.provenance();
    facts.push_back(
        {"Trained",
         absl::StrFormat(
             "by %s from %s, for %d steps on data %.12s", trained.job(),
             trained.parent_version() == 0
                 ? "a description"
                 : absl::StrCat("version ", trained.parent_version()),
             trained.progress().step(), trained.data_sha256())});
  }
  facts.push_back({"Inputs", PortsText(model.inputs())});
  facts.push_back({"Outputs", PortsText(model.outputs())});
  facts.push_back({"State", PortsText(model.states())});
  if (model.control_period() > 0)
    facts.push_back({"Period", absl::StrCat(model.control_period(), " s")});
  if (model.chunk() > 0)
    facts.push_back({"Chunk", absl::StrCat(model.chunk(), " actions")});
  if (model.observation_history() > 0) {
    facts.push_back(
        {"History", absl::StrCat(model.observation_history(), " ticks")});
  }
  if (const std::string noise = NoiseText(model.noise()); !noise.empty())
    facts.push_back({"Noise", noise});
  facts.push_back({"Parameters", absl::StrCat(model.parameter_count())});
  facts.push_back({"Digest", model.weights_digest()});
  PrintTable(facts);

  Table elements;
  for (const auto* ports : {&model.inputs(), &model.outputs()}) {
    for (const reflex::v1::PortInfo& port : *ports) {
      if (port.element_names().empty()) continue;
      elements.push_back(
          {port.name(), absl::StrJoin(port.element_names(), ", ")});
    }
  }
  PrintSection("Elements", elements);

  Table layers = {{"NAME", "TYPE", "OUTPUT", "PARAMETERS", "OPTIONS"}};
  for (const reflex::v1::LayerInfo& layer : model.layers()) {
    layers.push_back({layer.name(), layer.type(),
                      ShapeText(layer.output_shape()),
                      absl::StrCat(layer.parameter_count()),
                      absl::StrJoin(Sorted(layer.options()), " ",
                                    absl::PairFormatter("="))});
  }
  PrintSection("Layers", layers);

  Table metadata;
  for (const auto& [key, value] : Sorted(model.metadata())) {
    if (absl::StartsWith(key, Interface::kElementsKey)) continue;
    metadata.push_back({Shortened(key), Shortened(value)});
  }
  PrintSection("Metadata", metadata);

  Table notices;
  for (const std::string& notice : model.notices()) notices.push_back({notice});
  PrintSection("Notices", notices);
}

}  // namespace reflexd::cli
