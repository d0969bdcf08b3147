#include "client/cli/model_columns.h"

#include <algorithm>

#include "core/graph/tensor.h"
#include "core/layers/standardize.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using arrays::CsvPort;

CsvPort ColumnsOfPort(const api::PortInfo& port, CsvPort::Use use) {
  return {port.name(), {{port.shape().begin(), port.shape().end()}}, use};
}

// Adds a port that the header may name, unless its name is taken.
void AllowColumns(CsvPort port, std::vector<CsvPort>& ports) {
  if (std::ranges::count(ports, port.name, &CsvPort::name) > 0) return;
  port.use = CsvPort::Use::kOptional;
  ports.push_back(std::move(port));
}

void AllowOtherColumns(const api::ModelInfo& model,
                       std::vector<CsvPort>& ports) {
  for (const auto* side : {&model.inputs(), &model.outputs()}) {
    for (const api::PortInfo& port : *side)
      AllowColumns(ColumnsOfPort(port, CsvPort::Use::kOptional), ports);
  }
  for (const char* name : {"mask", "resets", "weights"})
    AllowColumns({name, {Shape()}}, ports);
}

}  // namespace

std::vector<CsvPort> AnalysisColumns(const api::ModelInfo& model) {
  std::vector<CsvPort> ports;
  for (const api::PortInfo& port : model.inputs())
    ports.push_back(ColumnsOfPort(port, CsvPort::Use::kRequired));
  AllowOtherColumns(model, ports);
  if (model.states().empty()) return ports;
  for (CsvPort& port : ports)
    port.row_shapes[0].insert(port.row_shapes[0].begin(), 1);
  return ports;
}

std::vector<CsvPort> StandardizerColumns(const api::ModelInfo& model,
                                         const std::string& layer) {
  const auto found =
      std::ranges::find_if(model.layers(), [&](const api::LayerInfo& other) {
        return other.type() == Standardize::kType &&
               (layer.empty() || other.name() == layer);
      });
  if (found == model.layers().end()) return {};
  std::vector<CsvPort> ports;
  for (const std::string& name : found->source_ports()) {
    for (const api::PortInfo& port : model.inputs()) {
      if (port.name() == name)
        ports.push_back(ColumnsOfPort(port, CsvPort::Use::kJoined));
    }
  }
  // The layer may read only a part of its one input, such as one frame.
  if (ports.size() == 1 && !found->output_shape().empty())
    ports[0].row_shapes = {{*found->output_shape().rbegin()}};
  AllowOtherColumns(model, ports);
  return ports;
}

}  // namespace reflexd::cli
