#include "core/formats/interface.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/json_value.h"
#include "core/graph/metadata.h"

namespace reflexd {
namespace {

constexpr size_t kMaxElementNames = 65'536;
constexpr size_t kMaxElementNameBytes = 256;
constexpr int64_t kMaxHistoryTicks = 1024;

absl::StatusOr<ElementNames> ParseElementNames(absl::string_view text) {
  const absl::StatusOr<Json> json = ParseJsonText(text);
  const Json::List* list = json.ok() ? json->As<Json::List>() : nullptr;
  if (list == nullptr || list->size() > kMaxElementNames) {
    return Invalid(
        R"(it must be a list of up to %d names, as in ["hip", "knee"])",
        kMaxElementNames);
  }
  ElementNames names;
  std::set<absl::string_view> seen;
  for (const Json& item : *list) {
    const auto* name = item.As<std::string>();
    if (name == nullptr || name->empty() ||
        name->size() > kMaxElementNameBytes || Printable(*name) != *name) {
      return Invalid("name %d must be printable text of 1 to %d bytes",
                     names.size(), kMaxElementNameBytes);
    }
    if (!seen.insert(*name).second)
      return Invalid("it has %s twice; rename one", Quote(*name));
    names.push_back(*name);
  }
  return names;
}

// An input and an output may share a name, and then both get the names.
absl::Status NamePort(const Graph& graph, absl::string_view port,
                      absl::string_view text, Interface& interface) {
  ASSIGN_OR_RETURN(const ElementNames names, ParseElementNames(text));
  bool found = false;
  for (const auto& [ports, named] :
       {std::pair{&graph.inputs(), &interface.inputs},
        {&graph.outputs(), &interface.outputs}}) {
    const auto match = std::ranges::find(*ports, port, &Port::name);
    if (match == ports->end()) continue;
    const Shape& shape = graph.shape(match->value);
    if (std::ssize(names) != ElementCount(shape) &&
        (shape.empty() || std::ssize(names) != shape.back())) {
      return Invalid("it has %d names for a port of %d values; give one each",
                     names.size(), ElementCount(shape));
    }
    (*named)[match - ports->begin()] = names;
    found = true;
  }
  return found ? absl::OkStatus()
               : Invalid("the model has no port %s", Quote(port));
}

absl::StatusOr<int64_t> ReadChunk(const Graph& graph, absl::string_view text) {
  const Port& port = graph.outputs().front();
  if (graph.outputs().size() > 1 && !FirstOutputIsAction(graph)) {
    return Invalid(
        "the model has several outputs; put the chunk first, and name it in "
        "'reflexd.action'");
  }
  const Shape& shape = graph.shape(port.value);
  int64_t actions = 0;
  if (!absl::SimpleAtoi(text, &actions) || actions < 1 || shape.empty() ||
      actions > shape[0]) {
    return Invalid(
        "%s must be a number of actions, from 1 to the first axis of output %s "
        "%s",
        Quote(text), Quote(port.name), ShapeText(shape));
  }
  return actions;
}

absl::StatusOr<int64_t> ReadHistory(const Graph& graph,
                                    absl::string_view text) {
  int64_t ticks = 0;
  if (!absl::SimpleAtoi(text, &ticks) || ticks < 1 ||
      ticks > kMaxHistoryTicks) {
    return Invalid("%s is not a number of ticks from 1 to %d", Quote(text),
                   kMaxHistoryTicks);
  }
  for (const Port& port : graph.inputs()) {
    const Shape& shape = graph.shape(port.value);
    if (!shape.empty() && shape[0] == ticks) continue;
    return Invalid("each input's first axis must be the %d ticks, but %s is %s",
                   ticks, Quote(port.name), ShapeText(shape));
  }
  return ticks;
}

absl::Status ReadInterfaceEntry(const Graph& graph, absl::string_view key,
                                absl::string_view text, Interface& interface) {
  if (absl::ConsumePrefix(&key, Interface::kElementsKey))
    return NamePort(graph, key, text, interface);
  if (key == "reflexd.features") {
    ASSIGN_OR_RETURN(interface.features, ParseElementNames(text));
  } else if (key == "reflexd.quaternion") {
    const auto port = std::ranges::find(graph.inputs(), text, &Port::name);
    if (port == graph.inputs().end() || graph.size(port->value) != 4)
      return Invalid("%s is no input of 4 values", Quote(text));
    interface.quaternion = port - graph.inputs().begin();
  } else if (key == "reflexd.control_period") {
    double& period = interface.control_period;
    if (!absl::SimpleAtod(text, &period) || !std::isfinite(period) ||
        period <= 0)
      return Invalid("%s is not a number of seconds above 0", Quote(text));
  } else if (key == "reflexd.chunk") {
    ASSIGN_OR_RETURN(interface.chunk, ReadChunk(graph, text));
  } else if (key == "reflexd.observation_history") {
    ASSIGN_OR_RETURN(interface.observation_history, ReadHistory(graph, text));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Interface> Interface::Of(const Graph& graph) {
  Interface interface {
    .inputs = std::vector<ElementNames>(graph.inputs().size()),
    .outputs = std::vector<ElementNames>(graph.outputs().size())
  };
  for (const auto& [key, text] : graph.metadata()) {
    if (!absl::StartsWith(key, "reflexd.")) continue;
    RETURN_IF_ERROR(Within("metadata " + Quote(key),
                           ReadInterfaceEntry(graph, key, text, interface)));
  }
  return interface;
}

std::string ElementText(const ElementNames& names, int64_t index) {
  return names.empty() ? absl::StrCat("value ", index)
                       : Quote(names[index % names.size()]);
}

}  // namespace reflexd
