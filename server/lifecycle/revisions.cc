#include "server/lifecycle/revisions.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/checkpoint.h"

namespace reflexd {
namespace {

bool IsStandardize(const Node& node) {
  return node.layer->type() == Standardize::kType;
}

template <typename T>
void CopyToField(const std::vector<T>& from,
                 google::protobuf::RepeatedField<T>* to) {
  to->Assign(from.begin(), from.end());
}

template <typename T>
std::vector<T> VectorOf(const google::protobuf::RepeatedField<T>& field) {
  return {field.begin(), field.end()};
}

}  // namespace

absl::Status CheckHasStatistics(const Version& version) {
  if (!version.standardizers().empty()) return absl::OkStatus();
  const std::vector<Node>& nodes = version.graph().nodes();
  const auto scaler = std::ranges::find_if(nodes, IsStandardize);
  if (scaler == nodes.end()) {
    return absl::FailedPreconditionError(
        "this version has no standardize layer, and so no statistics");
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "layer %s is no standardizer: its result is shifted or clipped, as in "
      "min-max scaling, so it holds a range and no statistics; to change the "
      "range, export the policy again",
      Quote(scaler->name)));
}

absl::StatusOr<Standardizer> FindStandardizer(const Version& version,
                                              const std::string& layer) {
  RETURN_IF_ERROR(CheckHasStatistics(version));
  const std::vector<Standardizer>& all = version.standardizers();
  if (layer.empty() && all.size() == 1) return all[0];
  std::vector<std::string> names;
  for (const Standardizer& standardizer : all) {
    const std::string& name = version.graph().nodes()[standardizer.node].name;
    if (name == layer) return standardizer;
    names.push_back(Quote(name));
  }
  return Invalid("'layer' must be one of %s, not %s",
                 absl::StrJoin(names, ", "), Quote(layer));
}

Statistics StatisticsOf(const KeptVersion& kept, const Graph& graph,
                        size_t node) {
  Statistics statistics = Statistics::Of(graph.nodes()[node]);
  // An ONNX model may have been stored without a word of its epsilon.
  if (statistics.epsilon == Epsilon() &&
      kept.record.format() == FormatName(Format::kOnnx)) {
    statistics.epsilon = Epsilon{.folded = true}.Unfolded(
        kept.loaded->graph().nodes()[node].parameter(Standardize::kPrecision));
  }
  return statistics;
}

stored::Revision RecordOfStatistics(const Graph& graph) {
  stored::Revision record;
  for (const Node& node : graph.nodes()) {
    if (!IsStandardize(node)) continue;
    const Statistics statistics = Statistics::Of(node);
    stored::Revision::Layer& layer = *record.add_layers();
    layer.set_name(node.name);
    CopyToField(statistics.mean, layer.mutable_mean());
    CopyToField(statistics.precision, layer.mutable_precision());
    CopyToField(statistics.running.mean, layer.mutable_running_mean());
    CopyToField(statistics.running.stddev, layer.mutable_running_stddev());
    layer.set_rows(statistics.running.rows);
    layer.set_batches(statistics.running.batches);
  }
  return record;
}

absl::StatusOr<Graph> WithStatistics(Graph graph,
                                     const stored::Revision& record) {
  for (const stored::Revision::Layer& layer : record.layers()) {
    const auto node =
        std::ranges::find(graph.nodes(), layer.name(), &Node::name);
    if (node == graph.nodes().end() || !IsStandardize(*node)) {
      return absl::DataLossError(absl::StrFormat(
          "the store has statistics for a layer %s that the version lacks; "
          "restore it from a backup",
          Quote(layer.name())));
    }
    const Statistics statistics{
        VectorOf(layer.mean()),
        VectorOf(layer.precision()),
        {VectorOf(layer.running_mean()), VectorOf(layer.running_stddev()),
         layer.rows(), layer.batches()},
        Statistics::Of(*node).epsilon};
    ASSIGN_OR_RETURN(graph,
                     statistics.ApplyTo(graph, node - graph.nodes().begin()));
  }
  return graph;
}

void Revise(Graph graph, const api::ActionShift& shift, KeptVersion& kept,
            Edit& edit) {
  const uint64_t number = kept.record.revision() + 1;
  edit.revision = {kept.loaded->number(), number,
                   RecordOfStatistics(graph).SerializeAsString()};
  kept.revision = std::make_shared<const Revision>(number, std::move(graph));
  kept.record.set_revision(number);
  *kept.record.mutable_action_shift() = shift;
  kept.record.clear_chosen_statistics();
  kept.record.clear_automatic_shift();
}

absl::StatusOr<Graph> ReadRevision(Store& store, const std::string& model,
                                   const Version& version, uint64_t revision) {
  if (revision == 0) return version.graph();
  ASSIGN_OR_RETURN(
      const std::string bytes,
      Within(absl::StrFormat("revision %d of model '%s' version %d", revision,
                             model, version.number()),
             store.ReadRevision(model, version.number(), revision)));
  stored::Revision record;
  RETURN_IF_ERROR(ParseRecord(bytes, record));
  return WithStatistics(version.graph(), record);
}

}  // namespace reflexd
