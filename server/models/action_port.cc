#include "server/models/action_port.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/graph/metadata.h"
#include "server/models/inputs.h"

namespace reflexd {

absl::StatusOr<size_t> FindActionPort(const Graph& graph,
                                      const std::string& named) {
  const std::vector<Port>& ports = graph.outputs();
  if (named.empty() && (ports.size() == 1 || FirstOutputIsAction(graph)))
    return 0;
  const auto port = std::ranges::find(ports, named, &Port::name);
  if (port != ports.end()) return port - ports.begin();
  return Invalid("its outputs are %s; set action-output to the action's name",
                 PortsText(graph, ports));
}

}  // namespace reflexd
